import ast

import pytest
from helpers import ROOT

from uarl.scripts import benchmark_identification, benchmark_training
from uarl.scripts.benchmark_gate import classify_truth
from uarl.scripts.true_system import TrueEnv, TrueSystem


@pytest.mark.parametrize(
    "fall_rate, mean_return, expected",
    [
        (0, 106, "passes"),
        (0.05, 120, "borderline"),
        (0, 97, "borderline"),
        (0.16, 120, "fails"),
        (0, 94, "fails"),
    ],
)
def test_truth_is_classified_against_both_limits(fall_rate, mean_return, expected):
    assert (
        classify_truth(
            {"truth": {"fall_rate": fall_rate, "return": mean_return}, "min_return": 100}
        )
        == expected
    )


def test_true_system_imports_nothing_of_the_project():
    tree = ast.parse((ROOT / "scripts/true_system.py").read_text())
    statements = [
        ast.unparse(node)
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert statements and not any("uarl" in statement for statement in statements)


@pytest.mark.slow
def test_identification_benchmark_scores_a_system():
    case = {"seed": 0, "index": 1, "sensor_noise": 0, "has_other_limb": False}
    record = {"case": case} | benchmark_identification.measure_system(**case)
    assert max(change["error"] for change in record["changes"]) < 0.01
    assert "| Systems explained | 1 of 1 (100%) |" in benchmark_identification.summarize_records(
        [record]
    )


def test_training_benchmark_measures_the_policy_on_a_system_with_the_configs_physics():
    system = benchmark_training.make_true_system("hopper_mass")
    nominal_mass = TrueEnv(TrueSystem("Hopper-v4")).core.model.body_mass.sum()
    assert TrueEnv(system).core.model.body_mass.sum() == pytest.approx(1.225 * nominal_mass)
    assert benchmark_training.compute_odrl_score("walker2d_gravity_5", 1837.5) == 50
    record = {"verdict": "deploy", "min_return": 100}
    outcomes = [[150, 0.05], [90, 0], [150, 0.2]]
    flags = [benchmark_training.is_wrong_deploy(record | {"final": each}) for each in outcomes]
    assert flags == [False, True, True]
