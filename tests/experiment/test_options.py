from dataclasses import dataclass

import pytest
from helpers import call_script, import_algorithm

from uarl.datasets.experiment.options import parse_config
from uarl.datasets.storage.errors import InputError

Config = import_algorithm("uarl_awac").Config
YAML = (
    "# café\nenv: Ant-v4\nsteps: 1e6\nladder:\n  noise: [1e-5, 1e-3]\nsteer: off\nproject: 1.10\n"
)


def parse(*arguments):
    return parse_config(Config, ["--env", "Ant-v4", *arguments])


@pytest.mark.parametrize(
    "argument, name, value",
    [
        ("--steps=1e6", "steps", 1_000_000),
        ("--steps=1_000", "steps", 1000),
        ("--finetune-steps=7", "finetune_steps", 7),
        ("--delta=1e-05", "delta", 1e-5),
        ("--steer=False", "steer", False),
        ("--wandb", "wandb", True),
        ("--target=None", "target", None),
        ("--temperature=None", "temperature", 0.3333),  # as a stored config.yaml has it
        ("--diversity=none", "diversity", "none"),
        ("--project=off", "project", "off"),
        ("--out=[a]: b", "out", "[a]: b"),
        ("--ladder={'mass': [1, [2, 3]]}", "ladder", {"mass": [[1, 1], [2, 3]]}),
        ("--ladder.mass=[1, 2]", "ladder", {"mass": [[1, 1], [2, 2]]}),
        ("--stand_in.body_ipos/leg-1/x=-0.1", "stand_in", {"body_ipos/leg-1/x": [-0.1, -0.1]}),
        ("--stand_in.mass=7", "stand_in", {"mass": [7, 7]}),
    ],
)
def test_values_mean_what_was_typed(argument, name, value):
    assert getattr(parse(argument), name) == value


@pytest.mark.parametrize(
    "argument, cause",
    [
        ("--steer=flase", "steer: 'flase' is not true or false"),
        ("--steps=2.7", "steps: '2.7' is not a whole number"),
        ("--episodes=None", "episodes: 'None' is not a number"),
        ("--steps=0", "steps must be above 0"),
        ("--tau=nan", "not a finite number"),
        ("--discount=1.5", "at most 1"),
        ("--episodes=1e9", "episodes must be at most 100,000"),
        ("--width=1e6", "width must be at most 8,192"),
        ("--critics=1", "at least 2"),
        ("--batch=7", "did you mean 'batch_size'"),
        ("--diversity=repell", "not one of none, paper, repel"),
        ("--ladder={mas: [1, 2]}", "unknown parameter 'mas'"),
        ("--ladder={mass: [1, 2], noise: [1]}", "as many levels"),
        ("--ladder={mass: 2}", "expected a .list."),
        ("--config=nowhere.yaml", "no such file"),
        ("--env=", "--env is required"),
        ("stray", "unrecognized"),
    ],
)
def test_invalid_values_are_refused(argument, cause):
    with pytest.raises(InputError, match=cause):
        parse(argument)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_windows_saves_it_and_flags_over_it(tmp_path, encoding):
    path = tmp_path / "c.yaml"
    path.write_text(YAML, encoding, newline="\r\n")
    config = parse_config(Config, ["--config", str(path), "--seed", "3"])
    assert (config.steps, config.steer, config.project, config.seed) == (10**6, False, "1.10", 3)
    assert config.ladder == {"noise": [[1e-5, 1e-5], [1e-3, 1e-3]]}


def test_yaml_pasted_with_no_break_spaces(tmp_path):
    (tmp_path / "c.yaml").write_text(YAML.replace(" ", "\xa0"), "utf-8")
    (tmp_path / "clean.yaml").write_text(YAML, "utf-8")
    assert parse(f"--config={tmp_path}/c.yaml") == parse(f"--config={tmp_path}/clean.yaml")


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "expected lines"),
        ("env: a\nenv: b", "line 1: 'env' is set twice"),
        ("stepz: 3", "did you mean 'steps'"),
        ("env: [", "c.yaml"),
        ("steps: 3", "--env is required"),
    ],
)
def test_bad_yaml_is_named(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        parse_config(Config, ["--config", str(tmp_path / "c.yaml")])


@pytest.mark.parametrize("name", ["uarl_cql", "sqog"])
def test_help_lists_shared_and_own_fields(name, capsys):
    with pytest.raises(SystemExit):
        parse_config(import_algorithm(name).Config, ["--help"])
    text = capsys.readouterr().out
    assert "episodes from the real system" in text and "target update rate" in text


def test_bad_input_is_one_line_and_status_2_before_any_work(tmp_path):
    process = call_script(
        "algorithms/sqog.py", env="Ant-v4", target="gone.npz", out=tmp_path / "run"
    )
    assert (process.returncode, process.stderr) == (2, "error: gone.npz: no such file\n")
    assert not (tmp_path / "run").exists()


def test_field_of_a_fork_has_only_the_bounds_that_it_declares():
    @dataclass
    class ForkConfig(Config):
        dropout: float = 0.0
        offset: float = -1.0

    assert parse_config(ForkConfig, ["--env=Ant-v4", "--offset=-3"]).offset == -3


@pytest.mark.parametrize(
    "text, cause",
    [
        ("env: " + "x" * 300_000, "over 256,000 bytes"),
        ("env: " + "[" * 5000, "nested too deeply"),
        (
            "a0: &a0 [1, 1]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)),
            "over 100,000 values",
        ),
    ],
    ids=["bytes", "depth", "aliases"],
)
def test_config_past_a_size_limit_is_refused(text, cause, tmp_path):
    (tmp_path / "large.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        parse_config(import_algorithm("edac").Config, [f"--config={tmp_path}/large.yaml"])


def test_network_past_the_weight_limit_is_refused_before_it_is_allocated():
    with pytest.raises(InputError, match="the limit is 100,000,000"):
        import_algorithm("edac").MLP([10, 8192, 8192, 1], None, members=500)
