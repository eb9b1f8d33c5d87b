"""Run a benchmark's cases in parallel processes, and keep their records so that it resumes."""

import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from tqdm import tqdm

from uarl.datasets.simulation.rollout import count_cores

Record = dict[str, Any]  # one line of JSON


def run_cases(
    measure: Callable[..., Record], cases: list[Record], path: Path, jobs: int | None
) -> list[Record]:
    """`measure(**case)` for each of `cases` that `path` does not hold yet."""
    lines = path.read_text().splitlines() if path.exists() else []
    records = [record for record in map(json.loads, lines) if record["case"] in cases]
    pending = [case for case in cases if case not in [record["case"] for record in records]]
    path.parent.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs or count_cores(), context) as pool, path.open("a") as file:
        futures = {pool.submit(measure, **case): case for case in pending}
        for future in tqdm(as_completed(futures), "cases", len(futures), disable=None):
            if future.exception():
                pool.shutdown(wait=False, cancel_futures=True)
            records.append({"case": futures[future], **future.result()})
            print(json.dumps(records[-1]), file=file, flush=True)
    return records


def format_table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def format_fraction(outcomes: list[bool]) -> str:
    return f"{sum(outcomes)} of {len(outcomes)}" + (
        f" ({sum(outcomes) / len(outcomes):.0%})" if outcomes else ""
    )
