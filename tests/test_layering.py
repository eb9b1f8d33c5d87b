import ast
import subprocess
import sys

import pytest
from helpers import ALGORITHMS, BASELINES, ROOT

from uarl.datasets.experiment.options import list_algorithms

LAYERS = ["storage", "simulation", "identification", "gate", "experiment"]


def list_imports(path):
    """Every imported name, by either kind of statement, at any depth."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


@pytest.mark.parametrize("index, layer", list(enumerate(LAYERS)))
def test_layer_imports_only_itself_and_earlier_layers(index, layer):
    paths = list((ROOT / "datasets" / layer).glob("*.py"))
    allowed = tuple(f"uarl.datasets.{name}." for name in LAYERS[: index + 1])
    names = [name for path in paths for name in list_imports(path) if name.startswith("uarl")]
    assert names and [name for name in names if not name.startswith(allowed)] == []


@pytest.mark.parametrize("name", [*ALGORITHMS, *BASELINES])
def test_algorithm_imports_only_generate(name):
    names = [each for each in list_imports(list_algorithms()[name]) if each.startswith("uarl")]
    assert names and all(each.startswith("uarl.datasets.generate") for each in names)


def test_verifying_a_policy_does_not_import_torch():
    program = (
        "import sys, uarl.scripts.verify, uarl.datasets.generate; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
