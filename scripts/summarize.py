"""Turn a directory of runs into a table and return curves across seeds, with 95% intervals.

    python scripts/summarize.py --runs runs/ablation [--beside runs/defaults] [--out DIR]

Runs are grouped by their whole config, less the seed. Writes summary.md, curves.png and runs.json,
a small record of each run that can be given back as --runs.
"""

import json
import re
from collections import defaultdict
from dataclasses import asdict, dataclass, fields
from itertools import product, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from matplotlib.figure import Figure
from scipy.stats import t as student_t

from uarl.datasets.experiment.code_versions import read_code_versions
from uarl.datasets.experiment.config import TaskConfig
from uarl.datasets.experiment.options import run_script
from uarl.datasets.experiment.run_directory import MUTABLE_FIELDS, complete_stored_config
from uarl.datasets.storage.errors import require
from uarl.datasets.storage.files import write_atomically

IGNORED = MUTABLE_FIELDS - {"target", "dataset", "policy"} | {"seed"}
CODE_KEYS = ("script_code", "shared_code")
OUTCOME = ("return", "normalized_score", "verdict")
FIGURES = (*OUTCOME, "behavior_return", "auroc", "tpr", "fpr", "samples")


@dataclass
class Config:
    runs: str  # a directory, searched at any depth, or a runs.json
    out: str | None = None  # default: the directory of `runs`
    beside: str | None = None  # more runs: those of the same script, task and seed are added


def read_run(directory: Path) -> dict[str, Any]:
    text = (directory / "config.yaml").read_text("utf-8")
    result = json.loads((directory / "result.json").read_bytes())
    metrics = map(json.loads, (directory / "metrics.jsonl").read_bytes().splitlines())
    return {
        "config": {"script": re.split("[ ,]", text)[1], **yaml.safe_load(text)},
        "inputs": text.partition("\n")[0].split()[-1],
        **{key: sorted({x[key] for x in read_code_versions(directory)}) for key in CODE_KEYS},
        "stages": [{key: stage.get(key) for key in FIGURES} for stage in result["stages"]],
        "curve": [[row["update"], round(row["return"], 1)] for row in metrics if "return" in row],
        **{key: result[key] for key in OUTCOME},
    }


def read_runs(source: Path) -> list[dict[str, Any]]:
    if source.is_file():
        runs = json.loads(source.read_bytes())
    else:
        directories = sorted(path.parent for path in source.rglob("metrics.jsonl"))
        runs = [
            read_run(directory) for directory in directories if (directory / "result.json").exists()
        ]
        if len(runs) < len(directories):
            print(f"Left out: {len(directories) - len(runs)} runs that have not finished")
    require(runs, f"runs {source}: found no finished run")
    for run in runs:  # else a field that a later version added would split the groups
        stored = complete_stored_config(run["config"])
        shared = {
            each.name: stored[each.name] for each in fields(TaskConfig) if each.name in stored
        }
        run["config"] = asdict(TaskConfig(**shared)) | stored
    return runs


def check_comparable(runs: list[dict[str, Any]], key: str) -> None:
    """Refuse `runs` unless they have one digest under `key`. Older records have none."""
    values = [run.get(key) or [None] for run in runs]
    digests = {x for each in values for x in ([each] if isinstance(each, str) else each)}
    names = sorted({f"{run['config']['script']} on {run['config']['env']}" for run in runs})
    require(
        len(digests) == 1,
        f"the runs of {', '.join(names[:4])} differ in their {key.replace('_', ' ')}, or it "
        "changed during one. Keep one version's runs in the directory",
    )


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\|<>*`\[\]&])", r"\\\1", " ".join(text.split()))


def get_task_key(run: dict[str, Any]) -> tuple[str, ...]:
    return run["config"]["script"], run["config"]["env"], *run["config"]["ladder"]


def find_counterparts(
    runs: list[dict[str, Any]], others: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Those of `others` that pair with one of `runs`, cut to its `max_stages`."""
    partners = {(*get_task_key(run), run["config"]["seed"]): run["config"] for run in runs}
    paired = []
    for run in others:
        config = run["config"]
        partner = partners.get((*get_task_key(run), config["seed"]))
        if partner and (count := partner.get("max_stages")) and run["stages"]:
            stages = run["stages"][:count]
            updates = config["steps"] + (len(stages) - 1) * config["finetune_steps"]
            run = run | {
                "config": config | {key: partner[key] for key in ("max_stages", "stand_in")},
                "stages": stages,
                "curve": [point for point in run["curve"] if point[0] <= updates],
                **{key: stages[-1].get(key) for key in OUTCOME},
                **({} if partner["stand_in"] or partner["target"] else {"verdict": None}),
            }
        paired += [run] if partner else []
    return paired


def compute_interval(values: list[float]) -> tuple[float, float]:
    """The mean, and the half-width of its 95% Student-t interval (NaN for one value)."""
    count = len(values)
    spread = np.std(values, ddof=1) / count**0.5 if count > 1 else np.nan
    return float(np.mean(values)), float(student_t.ppf(0.975, max(count - 1, 1)) * spread)


def format_cell(values: list[float | None], digits: int) -> str:
    present = [value for value in values if value is not None]
    if not present:
        return "–"
    mean, half_width = compute_interval(present)
    return f"{mean:.{digits}f}" + (f" ± {half_width:.{digits}f}" if len(present) > 1 else "")


def group_runs(runs: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Each group is named by its script, task and the fields that differ among that pair's runs."""
    groups = defaultdict(list)
    for run in runs:
        config, task_key = run["config"], get_task_key(run)
        peers = [other["config"] for other in runs if get_task_key(other) == task_key]
        varied = [
            k for k in config if k not in IGNORED and any(p.get(k) != config[k] for p in peers)
        ]
        groups[" ".join([*task_key, *(f"{key}={config[key]}" for key in varied)])].append(run)
    for members, key in product(groups.values(), ("inputs", *CODE_KEYS)):
        check_comparable(members, key)
    return dict(sorted(groups.items()))


def summarize_group(runs: list[dict[str, Any]]) -> dict[str, str]:
    def reduce_stages(key: str, reduce: Any) -> list[float | None]:
        values = [[s[key] for s in run["stages"] if s.get(key) is not None] for run in runs]
        return [reduce(each) if each else None for each in values]

    by_stage = zip_longest(*([s["auroc"] for s in run["stages"]] for run in runs))
    verdicts = [run["verdict"] for run in runs if run["verdict"]]
    return {
        "Seeds": str(len(runs)),
        "Return": format_cell([run["return"] for run in runs], 0),
        "Behaviour's": format_cell(reduce_stages("behavior_return", lambda each: each[-1]), 0),
        "Score": format_cell([run["normalized_score"] for run in runs], 1),
        "AUROC by stage": ", ".join(format_cell(list(values), 2) for values in by_stage) or "–",
        "TPR": format_cell(reduce_stages("tpr", np.mean), 2),
        "FPR": format_cell(reduce_stages("fpr", np.mean), 2),
        "Samples, thousands": format_cell(
            reduce_stages("samples", lambda each: each[-1] / 1000 or None), 0
        ),
        "Updates": format_cell([run["curve"][-1][0] for run in runs if run["curve"]], 0),
        "Deploy": f"{verdicts.count('deploy')} of {len(verdicts)}" if verdicts else "–",
    }


def format_markdown(groups: dict[str, list[dict[str, Any]]]) -> str:
    """One line for each group. A column with no figure in it is left out."""
    rows = [
        {
            "Runs": escape_markdown(name),
            **summarize_group(runs),
        }
        for name, runs in groups.items()
    ]
    header = [key for key in rows[0] if any(each[key] != "–" for each in rows)]
    lines = [header, ["---"] * len(header), *([each[key] for key in header] for each in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot_curves(groups: dict[str, list[dict[str, Any]]]) -> Figure:
    envs = sorted({runs[0]["config"]["env"] for runs in groups.values()})
    figure = Figure((10, 3.2 * len(envs)), layout="constrained")
    panels = dict(zip(envs, figure.subplots(len(envs), squeeze=False)[:, 0]))
    for name, runs in groups.items():
        points = defaultdict(list)
        for update, value in sorted(point for run in runs for point in run["curve"]):
            points[update].append(value)
        if points:
            mean, half_width = np.transpose(
                [compute_interval(values) for values in points.values()]
            )
            axes = panels[runs[0]["config"]["env"]]
            axes.plot(list(points), mean, ".-", label=name.replace("$", r"\$"))
            axes.fill_between(list(points), mean - half_width, mean + half_width, alpha=0.15)
            axes.set(xlabel="update", ylabel="return")
            axes.legend(fontsize="small", frameon=False)
    return figure


def main(config: Config) -> None:
    source = Path(config.runs).expanduser()
    runs = read_runs(source)
    if config.beside:
        runs += find_counterparts(runs, read_runs(Path(config.beside).expanduser()))
    out, groups = (
        Path(config.out or (source.parent if source.is_file() else source)),
        group_runs(runs),
    )
    write_atomically(out / "runs.json", ("[" + ",\n".join(map(json.dumps, runs)) + "]\n").encode())
    write_atomically(out / "summary.md", format_markdown(groups).encode())
    plot_curves(groups).savefig(out / "curves.png", dpi=90)
    print(format_markdown(groups))


if __name__ == "__main__":
    run_script(main, Config, __doc__)
