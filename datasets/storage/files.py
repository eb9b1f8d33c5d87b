"""Atomic writes, the guard against overwriting an input, and digests."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from uarl.datasets.storage.errors import require


def write_atomically(path: Path, content: Any) -> None:
    """Write bytes, or a dict of arrays as an .npz, to a temporary file, and rename it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            if isinstance(content, dict):
                np.savez(file, allow_pickle=False, **content)
            else:
                file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def check_outputs(
    outputs: Iterable[str | Path | None], inputs: Iterable[str | Path | None]
) -> None:
    """Refuse an output path that is a directory, an input, or an existing file inside an input."""
    sources = [Path(each).expanduser() for each in inputs if each]
    paths = [Path(each).expanduser().resolve() for each in outputs if each]
    require(len(set(paths)) == len(paths), "two outputs have the same path")
    for path in filter(Path.exists, paths):
        require(not path.is_dir(), f"output {path} is a directory; name a file")
        for source in filter(Path.exists, sources):
            is_input = path.samefile(source) or path.is_relative_to(source.resolve())
            require(not is_input, f"output {path} would overwrite the input {source}")


def write_json(path: str | Path, value: Any) -> None:
    """Strict JSON: a NaN or an infinity is written as null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    write_atomically(Path(path).expanduser(), (json.dumps(finite, indent=2) + "\n").encode())


def compute_digest(*parts: Any) -> str:
    """A short, stable name for arrays and JSON values."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(np.ascontiguousarray(part).data)
        else:
            hasher.update(json.dumps(part, sort_keys=True).encode())
    return hasher.hexdigest()[:16]
