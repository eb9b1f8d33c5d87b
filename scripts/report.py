"""Write a finished run's report.html, one self-contained file. Training calls this for you.

python scripts/report.py --run DIR [--figure variance.png]
"""

import base64
import io
import json
import math
import subprocess
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from uarl.datasets.experiment.options import run_script
from uarl.datasets.experiment.policy_files import list_run_files
from uarl.datasets.experiment.progress import OnlineSummary
from uarl.datasets.experiment.results import describe_online_stage
from uarl.datasets.identification.result import HeldOutWindows
from uarl.datasets.storage.errors import require
from uarl.datasets.storage.files import check_outputs, write_atomically
from uarl.scripts.rendering import can_render

BLUE, ORANGE, BLACK = "#0072b2", "#d55e00", "#222222"
MAX_PANELS = 24
CHECK_LABELS = {True: "pass", False: "FAIL", None: "not evaluated"}
GROUPS = {
    "calibration": ("trained range", BLUE),
    "shifted": ("next level", ORANGE),
    "target": ("target", BLACK),
}
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; } img { max-width: 100%; } pre { overflow-x: auto; }
p { overflow-wrap: anywhere; }
th, td { padding: .3rem 1rem .3rem 0; text-align: left; border-bottom: 1px solid #ddd; }
.deploy { color: #00694a; } .hold { color: #b03a00; }
"""


@dataclass
class Config:
    run: str  # a finished run's directory
    figure: str | None = None  # also save the critic variance figure here


def plot_variance(stages: list[dict[str, Any]]) -> Figure:
    """The paper's Fig. 4."""
    figure = Figure((max(6, 3 * len(stages)), 3.2), layout="constrained")
    row = figure.subplots(1, len(stages), sharey=True, squeeze=False)[0]
    scale = "log" if any(stage["threshold"] for stage in stages) else "linear"  # BC's variance is 0
    for index, (axes, stage) in enumerate(zip(row, stages)):
        groups = [(key, *style) for key, style in GROUPS.items() if key in stage["variance"]]
        for column, (key, _, color) in enumerate(groups):
            scores = np.array(stage["variance"][key], float)
            axes.plot(column + np.linspace(-0.3, 0.3, len(scores)), scores, ".", color=color)
        axes.axhline(stage["threshold"] or np.nan, color="gray", ls="--", label="threshold")
        axes.set_xticks(range(len(groups)), [label for _, label, _ in groups])
        axes.set(yscale=scale, title=f"Stage {index}: {stage['verdict'] or 'no target'}")
    row[0].set_ylabel("critic variance of an episode")
    row[-1].legend(frameon=False)
    return figure


def plot_returns(metrics: list[dict[str, Any]]) -> Figure:
    figure = Figure((9, 2.8), layout="constrained")
    axes = figure.subplots()
    for key, label, style in (("return", "policy", "o-"), ("behavior_return", "behaviour", "s")):
        rows = [row for row in metrics if key in row]
        axes.plot([row["update"] for row in rows], [row[key] for row in rows], style, label=label)
    axes.set(xlabel="update", ylabel="return", xlim=0)
    axes.legend(frameon=False)
    return figure


def plot_physics(physics: dict[str, Any], stages: list[dict[str, Any]]) -> Figure:
    bounds = dict(list(physics["bounds"].items())[:MAX_PANELS])
    row_count = math.ceil(len(bounds) / 4)
    figure = Figure((9, 2.0 * row_count), layout="constrained")
    for panel, (name, (low, high)) in enumerate(bounds.items()):
        axes = figure.add_subplot(row_count, min(len(bounds), 4), panel + 1)
        nominal = physics.get("parameters", {}).get(name, {}).get("nominal", 1)
        for index, stage in enumerate(stages):
            if stage["trained"]:
                lower, upper = stage["trained"].get(name, [nominal] * 2)
                span = [0 if name == "noise" else lower, upper]
                axes.plot(span, [index, index], "|-", color=BLUE, lw=3, ms=12, mew=2)
        axes.axvspan(low, high, facecolor=ORANGE, edgecolor=ORANGE, alpha=0.5, lw=1.5)
        (left, right), margin = axes.get_xlim(), 0.05 * abs(high)
        axes.set_xlim(min(left, low - margin), max(right, high + margin))
        axes.set_title(name, fontsize="medium", parse_math=False)
        axes.locator_params(axis="x", nbins=3)
        axes.set(yticks=range(len(stages)), ylim=(-0.5, len(stages) - 0.5))
        axes.set_ylabel("" if panel % 4 else "stage")
    return figure


def plot_residuals(residuals: dict[str, list[float]]) -> Figure:
    figure = Figure((9, 3.4), layout="constrained")
    axes = figure.subplots()
    for values, label, color in zip(
        zip(*residuals.values()), ("nominal", "identified"), (ORANGE, BLUE)
    ):
        axes.plot(np.maximum(values, 1e-8), "o", color=color, label=f"{label} model")
    axes.set_xticks(
        range(len(residuals)), [*residuals], rotation=90, fontsize="small", parse_math=False
    )
    axes.set(yscale="log", ylabel="median residual")
    axes.legend(frameon=False)
    return figure


def plot_windows(held_out: dict[str, Any]) -> Figure:
    """The four coordinates that the nominal model predicts worst, in each example window."""
    curves = {label: np.array(values) for label, values in held_out["examples"].items()}
    errors = np.square(curves["nominal"] - curves["logged"]).sum((0, 1))
    coordinates = np.sort(np.argsort(-errors)[:4])
    figure = Figure((9, 1 + 1.6 * len(coordinates)), layout="constrained")
    rows = figure.subplots(len(coordinates), len(curves["logged"]), sharex=True, squeeze=False)
    styles = {"logged": (BLACK, "."), "nominal": (ORANGE, "--"), "identified": (BLUE, "-")}
    for row, coordinate in zip(rows, coordinates):
        for window, axes in enumerate(row):
            for label, (color, style) in styles.items():
                values = curves[label][window, :, coordinate]
                axes.plot(held_out["times"], values, style, color=color, label=label)
        row[0].set_ylabel(held_out["names"][coordinate], parse_math=False)
    figure.supxlabel("seconds", fontsize="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def plot_sensitivity(sweeps: dict[str, Any], performance: dict[str, float]) -> Figure:
    figure = Figure((max(5, 3 * len(sweeps)), 4.2), layout="constrained")
    columns = figure.subplots(2, len(sweeps), sharex="col", sharey="row", squeeze=False).T
    for (top, bottom), (name, sweep) in zip(columns, sweeps.items()):
        for axes, key, limit in (
            (top, "failure_rates", "max_termination_rate"),
            (bottom, "returns", "min_return"),
        ):
            axes.plot(sweep["values"], sweep[key], "o-", color=BLUE)
            axes.axhline(performance[limit], color="gray", ls="--")
            axes.axvline(sweep["values"][-1], color=ORANGE)
        bottom.set_xlabel(name, parse_math=False)
    columns[0][0].set(ylabel="failure rate", ylim=(-0.05, 1.05))
    columns[0][1].set(ylabel="return")
    return figure


def format_figure(figure: Figure, title: str, caption: str) -> str:
    figure.savefig(content := io.BytesIO(), format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()
    return f'<h2>{title}</h2><p>{caption}</p><img alt="{title}" src="{source}">'


def format_table(header: list[str], rows: list[list[Any]]) -> str:
    def format_cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.0f}" if abs(value) >= 10 else f"{value:.2f}"
        return escape("–" if value is None else str(value))

    lines = ["".join(f"<th>{name}</th>" for name in header)]
    lines += ["".join(f"<td>{format_cell(value)}</td>" for value in row) for row in rows]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def format_verdict(result: dict[str, Any]) -> list[str]:
    parts = []
    if policy := result.get("policy"):
        name, digest = escape(policy["file"]), escape(str(policy["sha256"]))
        parts.append(f"<p>Policy: <code>{name}</code><br>SHA-256: <code>{digest}</code></p>")
    if result["checks"]:
        rows = [
            [k, CHECK_LABELS[each["passed"]], each["detail"]]
            for k, each in result["checks"].items()
        ]
        parts.append(format_table(["Check", "Result", "Detail"], rows))
        parts.append(
            "<p>A verdict is statistical evidence from simulation, not a safety proof.</p>"
        )
    if behavior := result.get("behavior"):
        outcomes = {"Behaviour policy": (behavior["return"], behavior["termination_rate"])}
        if performance := result.get("performance"):
            outcomes["Judged policy"] = performance["mean_return"], performance["termination_rate"]
        rows = [[name, value, f"{rate:.0%}"] for name, (value, rate) in outcomes.items()]
        parts.append("<h2>At the target</h2><p>The verdict is not for the behaviour policy.</p>")
        parts.append(format_table(["In the identified model", "Return", "Failures"], rows))
    if advice := result.get("advice"):
        parts += ["<h2>What to do</h2>", *(f"<p>{escape(line)}</p>" for line in advice)]
    if sweeps := result.get("sensitivity"):
        caption = "One parameter at a time, from nominal to the target (orange). Dashed: limits."
        parts.append(
            format_figure(plot_sensitivity(sweeps, result["performance"]), "Sensitivity", caption)
        )
    return parts


def format_physics(physics: dict[str, Any]) -> list[str]:
    parts = []
    if parameters := physics.get("parameters"):
        rows = [
            [
                name,
                f"{each['nominal']:.4g}",
                f"{each['value']:.4g}",
                "{:.4g} to {:.4g}".format(*each["interval"]),
                "yes" if each["determined"] else "no",
            ]
            for name, each in parameters.items()
        ]
        title = (
            "Changed parameters"
            if physics["explained"]
            else "The best fit, which does not explain the log"
        )
        parts += [
            f"<h2>{title}</h2>",
            format_table(
                ["Parameter", "Nominal", "Identified", "95% interval", "Determined"], rows
            ),
        ]
    if groups := physics.get("unidentifiable"):
        items = "".join(f"<li>{escape(', '.join(group))}</li>" for group in groups)
        summary = "<summary>Groups that can change with no effect on the log</summary>"
        parts.append(f"<details>{summary}<ul>{items}</ul></details>")
    if held_out := physics.get("held_out"):
        caption = f"Open-loop predictions: {HeldOutWindows(**held_out)}."
        parts.append(format_figure(plot_windows(held_out), "Held-out windows", caption))
    if residuals := physics.get("residuals"):
        caption = "One-step prediction errors, as a fraction of the standard deviation of a step."
        parts.append(format_figure(plot_residuals(residuals), "Residuals", caption))
    return parts


def format_stages(result: dict[str, Any], metrics: list[dict[str, Any]]) -> list[str]:
    stages, keys = result["stages"], ["return", "behavior_return", "auroc", "tpr", "fpr", "verdict"]
    header = ["Stage", "Return", "Behaviour's", "AUROC", "TPR", "FPR", "Verdict"]
    rows = [[index, *(stage[key] for key in keys)] for index, stage in enumerate(stages)]
    caption = "One dot an episode; none was trained on. Another controller's log scores high."
    parts = ["<h2>Stages</h2>", format_table(header, rows)]
    if online := stages[-1].get("online"):
        parts.append(f"<p>{escape(describe_online_stage(OnlineSummary.from_json(online)))}</p>")
    parts.append(format_figure(plot_variance(stages), "Critic variance", caption))
    if result["physics"] and result["physics"]["bounds"]:
        caption = "Blue: the range each stage trained on. Orange: the target's identified physics."
        parts.append(format_figure(plot_physics(result["physics"], stages), "Physics", caption))
    caption = "Each stage is measured on the physics that it trains on, so return may drop."
    return [*parts, format_figure(plot_returns(metrics), "Return", caption)]


def format_animation(directory: Path) -> str:
    """Rendering runs in its own process, since a broken OpenGL driver aborts it."""
    path = directory / "comparison.gif"
    if not path.exists() and can_render():
        command = [sys.executable, "-m", "uarl.scripts.animate", f"--run={directory}"]
        subprocess.run(command, capture_output=True)
    if not path.exists():
        return ""
    source = "data:image/gif;base64," + base64.b64encode(path.read_bytes()).decode()
    caption = "The behaviour policy (left) and the trained one (right), at the identified physics."
    return f'<p>{caption}</p><img alt="Both policies" src="{source}">'


def format_head(title: str) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width">\n'
        f"<title>UARL: {escape(title)}</title><style>{STYLE}</style>"
    )


def render_identification(physics: dict[str, Any], env: str, dataset: str) -> str:
    parts = [format_head(dataset), "<h1>Identification</h1>"]
    parts.append(f"<p>Model: {escape(env)}. Log: {escape(dataset)}.</p>")
    parts += [f"<p class=hold>{escape(physics['problem'])}</p>"] if physics["problem"] else []
    return "\n".join([*parts, *format_physics(physics)])


def render_report(result: dict[str, Any], title: str, *sections: str, animation: str = "") -> str:
    """`result` is the JSON of a run or of verify.py. `sections` are appended as HTML."""
    verdict = escape(result["verdict"] or "none, with no target")
    parts = [
        format_head(title),
        f'<h1 class="{verdict}">Verdict: {verdict}</h1>',
        f"<p>Task: {escape(result['env'])}. Target: {escape(result['target'] or 'none')}.</p>",
        animation,
    ]
    return "\n".join(
        [*parts, *format_verdict(result), *format_physics(result["physics"] or {}), *sections]
    )


def main(config: Config) -> None:
    directory = Path(config.run).expanduser()
    require(
        (directory / "result.json").is_file(),
        f"run {directory} has no result.json: is it finished?",
    )
    check_outputs([config.figure], list_run_files(directory))
    result = json.loads((directory / "result.json").read_bytes())
    metrics = [json.loads(line) for line in (directory / "metrics.jsonl").read_bytes().splitlines()]
    sections = format_stages(result, metrics) if result["stages"] else []
    sections.append(
        f"<h2>Config</h2><pre>{escape((directory / 'config.yaml').read_text('utf-8'))}</pre>"
    )
    animation = format_animation(directory) if result.get("behavior") else ""
    page = render_report(result, directory.name, *sections, animation=animation)
    write_atomically(directory / "report.html", page.encode())
    if config.figure and result["stages"]:
        plot_variance(result["stages"]).savefig(config.figure, dpi=110)


if __name__ == "__main__":
    run_script(main, Config, __doc__)
