"""The settings of benchmark.py, which its parts share."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from uarl.datasets.simulation.rollout import count_cores
from uarl.scripts.sync_copies import ALGORITHMS

Part = Literal[
    "updates",
    "trained",
    "overhead",
    "collection",
    "fit",
    "commands",
    "loading",
    "startup",
    "loop",
    "memory",
]


@dataclass
class Config:
    # Also: trained, overhead, loop and memory
    parts: list[Part] = field(
        default_factory=lambda: ["updates", "collection", "fit", "commands", "loading", "startup"]
    )
    scripts: list[str] = field(
        default_factory=lambda: list(ALGORITHMS)
    )  # `updates` takes baselines
    envs: list[str] = field(default_factory=lambda: ["Hopper-v4", "Ant-v4"])
    threads: list[int] = field(default_factory=lambda: sorted({1, count_cores()}))
    precisions: list[str] = field(default_factory=lambda: ["auto", "float32"])
    episodes: list[int] = field(default_factory=lambda: [50])  # data sizes; the paper's is 999
    scales: list[int] = field(default_factory=lambda: [1, 10])  # of the other parts' inputs
    compile: bool = True
    device: str = "auto"
    graph_updates: int = 0
    seed_count: int = 1  # `updates`: seeds that train in one process; their rates are summed
    step_scale: float = 1.0  # `updates`: of the number of updates; raise it on a GPU
    runs: list[str] = field(default_factory=list)  # `trained`: directories of finished runs
    task: str = "ant_mass.yaml"  # `loop`: the config
    d3rlpy: str | None = None  # a Python interpreter that has d3rlpy, to time it too


def time_call(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> float:
    start_time = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start_time
