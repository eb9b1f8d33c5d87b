import csv
import json
import shutil

import pytest
from helpers import train_script

from uarl.datasets.storage.errors import InputError
from uarl.scripts import launch, make_table, summarize


def write_records(path, scores, env="Task{}"):
    records = [
        {
            "config": dict(script=script, env=env.format(task), dataset="medium", seed=seed),
            "return": 10 * score,
            "normalized_score": score,
            "curve": [[1000, 0]],
        }
        for script, tasks in scores.items()
        for task, seeds in enumerate(tasks)
        for seed, score in enumerate(seeds)
    ]
    path.write_text(json.dumps(records))
    make_table.main(make_table.Config(str(path)))
    with (path.parent / "table.csv").open(encoding="utf-8") as file:
        return list(csv.reader(file))


def test_iqm_drops_the_outer_quarters_and_resamples_within_tasks(tmp_path):
    scores = {"a": [[0, 0], [10, 10], [20, 20], [900, 900]], "b": [[1, 3], [5, 7]]}
    rows = write_records(tmp_path / "runs.json", scores)
    assert rows[0] == ["Normalized score", "a", "b"]
    assert rows[1] == ["Task0 medium", "0.0 ± 0.0", "2.0 ± 12.7"] and rows[3][2] == "–"
    assert rows[-1] == ["IQM", "15.0 (15.0 to 15.0)", "–"]  # b lacks two tasks
    # The middle two of four are the larger draw of the first task and the smaller of the second.
    assert make_table.compute_iqm_interval(scores["b"]) == (4, 3, 5)


def test_names_stay_text_in_every_format(tmp_path):
    rows = write_records(tmp_path / "runs.json", {"=my_fork": [[-1]]}, env=r"\input{{x}}|<b>50%")
    assert rows[0][1] == "'=my_fork" and rows[1][1] == "-1.0"
    assert r"\\input{x}\|\<b\>50% medium" in (tmp_path / "table.md").read_text()
    latex = (tmp_path / "table.tex").read_text()
    assert r"\textbackslash{}input\{x\}" in latex and r"50\%" in latex and r"=my\_fork" in latex


def test_runs_of_different_code_are_not_pooled(tmp_path):
    settings = dict(env="Reach-v0", dataset="random", episodes=2, steps=2, width=4)
    for seed in (0, 1):
        train_script("bc", tmp_path / str(seed), **settings, seed=seed)
    make_table.main(make_table.Config(str(tmp_path)))
    assert "| Seeds | 2 |" in (tmp_path / "table.md").read_text()
    shutil.copytree(tmp_path / "1", tmp_path / "copy")
    with pytest.raises(InputError, match="two runs of one seed"):
        make_table.main(make_table.Config(str(tmp_path)))
    (version,) = json.loads((tmp_path / "1/code.json").read_text())
    (tmp_path / "1/code.json").write_text(json.dumps([version | {"script_code": "edited"}]))
    for module in (make_table, summarize):
        with pytest.raises(InputError, match="differ in their script code"):
            module.main(module.Config(str(tmp_path)))


def test_each_script_gets_its_own_grid_and_its_section_of_the_config():
    grids = dict(grid={"steps": ["5"]}, script_grids={"iql": {"beta": ["1", "2"]}})
    jobs = launch.make_jobs(launch.Config(["edac", "iql"], ["hopper_medium"], "out", **grids))
    names = ["edac_hopper_medium", "iql_hopper_medium_beta=1", "iql_hopper_medium_beta=2"]
    assert [job.directory.name for job in jobs] == [f"{name}_seed0" for name in names]
    config = launch.parse_config(launch.import_file(jobs[0].command[1]).Config, jobs[0].command[2:])
    assert (config.critics, config.steps) == (50, 5)
