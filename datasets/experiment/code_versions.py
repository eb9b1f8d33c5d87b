"""Record which code trained a run, so that results of different code are never pooled."""

import hashlib
import inspect
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from uarl.datasets.storage.files import write_json

SHARED_DIRECTORY = Path(__file__).parents[1]


def hash_files(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


@cache
def hash_shared_code() -> str:
    paths = [*SHARED_DIRECTORY.rglob("*.py"), *SHARED_DIRECTORY.glob("policies/*.npz")]
    return hash_files(sorted(paths))


def compute_code_version(config_class: type) -> dict[str, str]:
    """Digests of the script that defines `config_class`, and of the shared code and policies."""
    script = Path(inspect.getfile(config_class))
    return {"script_code": hash_files([script]), "shared_code": hash_shared_code()}


def read_code_versions(directory: Path) -> list[dict[str, str]]:
    path = directory / "code.json"
    return json.loads(path.read_bytes()) if path.exists() else []


def record_code_version(directory: Path, version: dict[str, str]) -> None:
    if version not in (versions := read_code_versions(directory)):
        write_json(directory / "code.json", [*versions, version])
