"""Turn a directory of runs into a paper's table: tasks by methods, in Markdown, CSV and LaTeX.

    python scripts/make_table.py --runs runs/baselines [--out DIR]

A cell is the mean over seeds with its 95% Student-t interval. The last row is the interquartile
mean (IQM) of a method's normalized scores, with a 95% bootstrap interval that resamples seeds
within each task (Agarwal et al., 2021). Runs of different code or inputs are refused.
"""

import csv
import io
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import trim_mean

from uarl.datasets.experiment.options import run_script
from uarl.datasets.storage.errors import require
from uarl.datasets.storage.files import write_atomically
from uarl.scripts.summarize import (
    IGNORED,
    check_comparable,
    escape_markdown,
    format_cell,
    read_runs,
)

BOOTSTRAP_SAMPLES = 10_000
LATEX_COMMANDS = {"\\": "backslash", "^": "asciicircum", "~": "asciitilde"}
LATEX_COMMANDS |= {"<": "less", ">": "greater", "|": "bar"}

Run = dict[str, Any]  # as in runs.json
Cells = dict[tuple[str, str], list[Run]]  # by task and method


@dataclass
class Config:
    runs: str  # a directory, searched at any depth, or a runs.json
    out: str | None = None  # where table.md, table.csv and table.tex go; default: beside the runs


def get_task_label(run: Run) -> str:
    config = run["config"]
    parts = [config["env"], config["dataset"], *config["ladder"], config["target"]]
    return " ".join(part for part in parts if part)


def group_cells(runs: list[Run]) -> Cells:
    """A method is a script, and the values of the fields that it was run with several of."""
    pairs = defaultdict(list)
    varied: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        pairs[get_task_label(run), run["config"]["script"]].append(run["config"])
    for (_, script), configs in pairs.items():
        keys = {key for config in configs for key in config} - IGNORED
        varied[script] |= {k for k in keys if any(x.get(k) != configs[0].get(k) for x in configs)}
    cells = defaultdict(list)
    for run in runs:
        config = run["config"]
        settings = [f"{key}={config.get(key)}" for key in sorted(varied[config["script"]])]
        cells[get_task_label(run), " ".join([config["script"], *settings])].append(run)
    return dict(cells)


def check_cells(cells: Cells) -> None:
    check_comparable([run for runs in cells.values() for run in runs], "shared_code")
    for index, key in enumerate(("inputs", "script_code")):
        for label in {pair[index] for pair in cells}:
            check_comparable(
                [x for pair in cells if pair[index] == label for x in cells[pair]], key
            )
    for (task, method), runs in cells.items():
        seeds = [run["config"]["seed"] for run in runs]
        require(len(set(seeds)) == len(seeds), f"{method} on {task} has two runs of one seed")


def compute_iqm_interval(scores: list[list[float]]) -> tuple[float, float, float]:
    """The IQM of `scores`, which has each task's seeds, and its stratified bootstrap interval."""
    rng = np.random.default_rng(0)
    samples = np.hstack([rng.choice(each, (BOOTSTRAP_SAMPLES, len(each))) for each in scores])
    low, high = np.quantile(trim_mean(samples, 0.25, axis=1), [0.025, 0.975])
    return float(trim_mean(np.concatenate(scores), 0.25)), float(low), float(high)


def format_iqm(scores: list[list[float]]) -> str:
    """Only a method with as many seeds on every task has one, since tasks must weigh alike."""
    if len(counts := {*map(len, scores)}) > 1:
        return "–"
    iqm, low, high = compute_iqm_interval(scores)
    return f"{iqm:.1f}" + f" ({low:.1f} to {high:.1f})" * (counts != {1})


def make_rows(cells: Cells) -> list[list[str]]:
    """The header first. If any task has no reference scores, all cells are returns."""
    tasks, methods = (sorted({pair[index] for pair in cells}) for index in (0, 1))
    is_normalized = all(x["normalized_score"] is not None for runs in cells.values() for x in runs)
    key, digits = ("normalized_score", 1) if is_normalized else ("return", 0)
    values = {m: [[run[key] for run in cells.get((t, m), [])] for t in tasks] for m in methods}
    rows = [["Normalized score" if is_normalized else "Return", *methods]]
    for index, task in enumerate(tasks):
        rows.append([task, *(format_cell(values[method][index], digits) for method in methods)])

    def format_counts(counts: set[int]) -> str:
        return f"{min(counts):,}" + f" to {max(counts):,}" * (len(counts) > 1)

    updates = [
        {run["curve"][-1][0] for t in tasks for run in cells.get((t, m), []) if run["curve"]} or {0}
        for m in methods
    ]
    rows.append(["Updates", *map(format_counts, updates)])
    rows.append(["Seeds", *(format_counts({*map(len, values[m])}) for m in methods)])
    return rows + [["IQM", *(format_iqm(values[m]) for m in methods)]] if is_normalized else rows


def format_markdown(rows: list[list[str]]) -> str:
    header, *body = ([*map(escape_markdown, row)] for row in rows)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))


def format_csv(rows: list[list[str]]) -> str:
    """A label that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    for row_index, row in enumerate(rows):
        csv.writer(text).writerow(
            "'" * (0 in (row_index, index) and cell.lstrip()[:1] in "=+-@") + cell
            for index, cell in enumerate(row)
        )
    return text.getvalue()


def format_latex(rows: list[list[str]]) -> str:
    """A `tabular` that needs the booktabs package."""

    def escape_character(match: re.Match[str]) -> str:
        name = LATEX_COMMANDS.get(match[0])
        return rf"\text{name}{{}}" if name else "\\" + match[0]

    def format_row(row: list[str]) -> str:
        cells = [re.sub(r"[\\^~<>|&%$#_{}]", escape_character, " ".join(x.split())) for x in row]
        return "{}" + " & ".join(cells).replace("±", r"$\pm$").replace("–", "--") + r" \\"

    header, *body = map(format_row, rows)
    lines = [rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", r"\toprule", header, r"\midrule"]
    return "\n".join([*lines, *body, r"\bottomrule", r"\end{tabular}", ""])


def main(config: Config) -> None:
    source = Path(config.runs).expanduser()
    cells = group_cells(read_runs(source))
    check_cells(cells)
    rows = make_rows(cells)
    out = Path(config.out or (source.parent if source.is_file() else source)).expanduser()
    for suffix, format_rows in dict(md=format_markdown, csv=format_csv, tex=format_latex).items():
        write_atomically(out / f"table.{suffix}", format_rows(rows).encode())
    print(format_markdown(rows))


if __name__ == "__main__":
    run_script(main, Config, __doc__)
