"""The policy files in a run directory."""

import hashlib
from pathlib import Path

from uarl.datasets.gate.verdict import PolicyFile

SUFFIXES = (".npz", ".pt2", ".onnx")
FINAL_NAMES = {
    ".npz": "policy.npz",
    ".pt2": "actor.pt2",
}  # policy.pt2 is export.py's default output


def find_policy_file(directory: Path, stem: str) -> Path | None:
    paths = [directory / f"{stem}{suffix}" for suffix in SUFFIXES]
    return next((path for path in paths if path.is_file()), None)


def find_final_policy(directory: Path) -> Path | None:
    paths = [directory / name for name in FINAL_NAMES.values()]
    return next((path for path in paths if path.is_file()), None)


def list_run_files(directory: Path) -> list[Path]:
    """The files that training wrote, which no other command may overwrite."""
    names = ("checkpoint.pt", "config.yaml", "result.json", "metrics.jsonl", "code.json")
    patterns = (*names, "actor.pt2", "*.npz", "policy_*.pt2", "behavior.*")
    return [path for pattern in patterns for path in directory.glob(pattern)]


def describe_policy_file(name: str | Path, path: Path | None) -> PolicyFile:
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest() if path and path.is_file() else None
    return PolicyFile(str(name), sha256)
