"""Keep the algorithm files' shared definitions identical.

    python scripts/sync_copies.py                                    # list copies that differ
    python scripts/sync_copies.py --source algorithms/uarl_awac.py   # copy its versions to the rest

A top-level name is shared if several files define it and it is not in UNSHARED_NAMES. A definition
under the comment "# Variant: NAME" is shared only with those of the same variant, so that a
baseline can have a simpler one. A new shared name must be pasted into each file once, and imports
are yours to update.
"""

import ast
import sys
from dataclasses import dataclass
from pathlib import Path

from uarl.datasets.experiment.options import list_algorithms, run_script
from uarl.datasets.storage.errors import require

ALGORITHMS = ("uarl_cql", "uarl_awac", "uarl_td3bc", "sqog", "edac")
ALGORITHM_DIRECTORY = Path(__file__).parents[1] / "algorithms"
UNSHARED_NAMES = {"ALGORITHM", "MIN_COMPILED_UPDATES", "Config", "Agent"}


@dataclass
class Config:
    source: str | None = None  # the file that was edited


def get_definitions(path: Path) -> dict[str, str]:
    """The text of each top-level function, class and constant that could be shared."""
    text = path.read_text("utf-8")
    lines, found = text.splitlines(keepends=True), {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            name, first = node.name, min(each.lineno for each in (node, *node.decorator_list))
        elif isinstance(node, ast.Assign):
            name, first = ast.unparse(node.targets[0]), node.lineno
        else:
            continue
        if name not in UNSHARED_NAMES:
            _, _, variant = lines[first - 2].partition("# Variant: ")
            found[f"{name} {variant}".strip()] = "".join(lines[first - 1 : node.end_lineno])
    return found


def get_differing_names(paths: list[Path]) -> list[str]:
    versions: dict[str, set[str]] = {}
    for path in paths:
        for name, text in get_definitions(path).items():
            versions.setdefault(name, set()).add(text)
    return [name for name, texts in versions.items() if len(texts) > 1]


def propagate_definitions(source: Path, paths: list[Path]) -> None:
    originals = get_definitions(source)
    for path in paths:
        text = path.read_text("utf-8")
        for name, copy in get_definitions(path).items():
            if originals.get(name, copy) != copy:
                text = text.replace("\n" + copy, "\n" + originals[name], 1)
                print(f"{path.name}: {name}")
        path.write_text(text, "utf-8")


def main(config: Config) -> None:
    paths = list(list_algorithms().values())
    if config.source:
        require(Path(config.source).is_file(), f"source {config.source}: no such file")
        propagate_definitions(Path(config.source), paths)
    if names := get_differing_names(paths):
        sys.exit(f"copies differ: {', '.join(names)}")
    print("All copies are identical.")


if __name__ == "__main__":
    run_script(main, Config, __doc__)
