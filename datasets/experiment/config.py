"""The fields that every algorithm shares: the task, its budget, the gate and the output."""

import math
import re
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, ClassVar, Literal, get_type_hints

from uarl.datasets.gate.target import GateSettings
from uarl.datasets.simulation.distribution import Ranges, parse_range
from uarl.datasets.simulation.rollout import count_cores
from uarl.datasets.storage.errors import require


@dataclass(frozen=True)
class Bounds:
    """The valid values of a numeric field: `width: Annotated[int, Bounds(1, 8192)]`."""

    lower: float = 0
    upper: float = math.inf
    includes_lower: bool = True
    includes_upper: bool = True

    def check_value(self, name: str, value: float) -> None:
        relation = "at least" if self.includes_lower else "above"
        is_valid = value > self.lower or (value == self.lower and self.includes_lower)
        require(is_valid, f"{name} must be {relation} {self.lower:,}, not {value}")
        relation = "at most" if self.includes_upper else "below"
        is_valid = value < self.upper or (value == self.upper and self.includes_upper)
        require(is_valid, f"{name} must be {relation} {self.upper:,}, not {value}")


POSITIVE = Bounds(includes_lower=False)
TERMINATION_RATE = Bounds(0.001, 0.5)
Positive = Annotated[float, POSITIVE]
NonNegative = Annotated[float, Bounds()]
Fraction = Annotated[float, Bounds(0, 1)]
Count = Annotated[int, POSITIVE]
EpisodeCount = Annotated[int, Bounds(1, 100_000)]
SEED, MAX_SEEDS = Bounds(0, 2**32 - 1), 32  # torch has 32 CUDA streams
Seed = Annotated[int, SEED]


@dataclass(frozen=True)
class ModeDefault:
    plain: Any  # in plain offline RL
    loop: Any  # in UARL's loop with `--online false`
    online: Any

    def __str__(self) -> str:
        loop = f"; in the loop {self.loop}" * (self.loop != self.plain)
        return f"{self.plain}{loop}" + f"; online {self.online}" * (self.online != self.loop)


def by_mode(plain: Any, loop: Any = None, online: Any = None) -> Any:
    """A field's default in each mode. One that is left out is that of the mode before it."""
    loop = plain if loop is None else loop
    return ModeDefault(plain, loop, loop if online is None else online)


def check_bounds(config: Any) -> None:
    """Check each field of the dataclass `config` that is annotated with `Bounds`."""
    for name, annotation in get_type_hints(type(config), include_extras=True).items():
        for bounds in getattr(annotation, "__metadata__", ()):
            if isinstance(bounds, Bounds) and getattr(config, name) is not None:
                bounds.check_value(name, getattr(config, name))


@dataclass
class TaskConfig:
    env: str  # a Gymnasium id; "my_module:MyTask-v0" imports your own
    ladder: dict[str, list[Any]] = field(default_factory=dict)  # levels, as {mass: [1, 5, 10]}
    target: str | None = None  # episodes from the real system, D_w
    columns: dict[str, Any] = field(default_factory=dict)  # its headers, if it holds recordings
    stand_in: dict[str, Any] = field(default_factory=dict)  # physics simulated when no target
    dataset: str | None = None  # nominal data, D_0: a file, a Minari id or a D4RL recipe
    policy: str = (
        "expert"  # the behaviour policy: expert, medium, random, a file or module:function
    )

    normalize: bool = True  # standardize observations by the first dataset's statistics
    normalize_reward: bool = False  # scale rewards so that its returns span the time limit
    published: bool = False  # the authors' initialization, update order and log-std handling

    steps: Count = by_mode(10_000, online=5_000)  # updates in the first stage
    finetune_steps: Count = 5_000  # updates in each later stage, or between its validations
    online: bool = False  # a script that fine-tunes online overrides this default
    online_steps: Annotated[int | None, POSITIVE] = None  # budget; default: 24 * finetune_steps
    simulation_count: Annotated[int, Bounds(1, 1024)] = 32  # that collect at once, when online
    samples_per_update: Annotated[int, Bounds(1, 1024)] = 8  # simulator steps, when online
    episodes: EpisodeCount = 50  # episodes in each dataset
    eval_episodes: Annotated[int, Bounds(2, 10_000)] = 20  # for each figure; twice for a threshold
    extra_stages: Annotated[int, Bounds()] = 2  # retries on a range that covers the target
    retry_trust: Fraction = 0.1  # with `--online false`, scales Q from the first retry on
    max_stages: Annotated[int | None, POSITIVE] = None  # stop after this many, whatever the verdict

    steer: bool = True  # leave the ladder where it does not lead to the target
    gate: Literal["full", "variance"] = "full"  # `variance` is the paper's rule, and is not safe
    competence: Positive = 0.85  # fraction of the reference's gain over idling that `deploy` needs
    reference_return: float | None = None  # default: the behaviour policy's, or the target log's
    max_termination_rate: Annotated[float, TERMINATION_RATE] = 0.1  # the most that `deploy` allows
    termination: Literal["failure", "success"] = "failure"  # what ending before the limit means
    window: Annotated[int | None, POSITIVE] = None  # read variance on this many first steps only
    rest_input: bool = False  # give critics a state's distance from rest, to detect reset noise

    seed: Seed = 0
    seeds: list[int] = field(default_factory=list)  # train these in one process, in place of `seed`
    out: str | None = None  # the run directory; default: under runs/, named after the config
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    threads: Annotated[int | None, Bounds(1, 1024)] = None  # default: 1 to update, all to simulate
    precision: Literal["auto", "bfloat16", "float32"] = "auto"  # of the matrix products
    compile: bool | None = None  # default: on where compilation reduces the total run time
    graph_updates: Annotated[int, Bounds(0, 256)] = 0  # replay up to this many as one CUDA graph
    eval_every: Count = 2_500  # updates between points of the return curve
    log_every: Count = 500  # updates between rows of losses
    wandb: bool = False  # log to wandb too; always on under a wandb agent
    project: str = "uarl"  # the wandb project

    @property
    def in_loop(self) -> bool:
        """False for plain offline RL, where some of an algorithm's defaults differ."""
        return bool(self.ladder or self.target or self.stand_in)

    @property
    def simulation_threads(self) -> int:
        return self.threads or count_cores()

    def get_ladder_levels(self) -> list[Ranges]:
        return [dict(zip(self.ladder, level)) for level in zip(*self.ladder.values())]

    def get_gate_settings(self) -> GateSettings:
        names = [each.name for each in fields(GateSettings) if each.name != "thread_count"]
        values = {name: getattr(self, name) for name in names}
        return GateSettings(**values, thread_count=self.simulation_threads)

    def __post_init__(self) -> None:
        self.online = self.in_loop and self.online is not False
        if self.online_steps is None:
            self.online_steps = 24 * self.finetune_steps
        mode = "online" if self.online else "loop" if self.in_loop else "plain"
        for each in fields(self):
            if isinstance(each.default, ModeDefault):
                value = getattr(self, each.name)
                is_default = value is None or value is each.default
                setattr(self, each.name, getattr(each.default, mode) if is_default else value)
        check_bounds(self)
        require(len(self.seeds) <= MAX_SEEDS, f"seeds has over {MAX_SEEDS} values")
        require(len({*self.seeds}) == len(self.seeds), f"seeds repeats a value: {self.seeds}")
        for seed in self.seeds:
            SEED.check_value("seeds", seed)
        require(self.target or not self.columns, "columns names a target's headers: give --target")
        is_device = re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device)
        require(is_device, f"device must be auto, cpu or cuda, not {self.device}")
        self.stand_in = {name: parse_range(value, name) for name, value in self.stand_in.items()}
        self.ladder = {
            name: [parse_range(level, name) for level in levels]
            for name, levels in self.ladder.items()
        }
        lengths = {len(levels) for levels in self.ladder.values()}
        require(len(lengths) < 2 and 0 not in lengths, "ladder: give each parameter as many levels")


@dataclass
class BaselineConfig(TaskConfig):
    """For a comparison method, which has one form and never fine-tunes online."""

    has_loop: ClassVar[bool] = False

    def __post_init__(self) -> None:
        unused = ["online", "published", "simulation_count", "samples_per_update", "retry_trust"]
        for name in (*unused, "rest_input", "graph_updates"):
            is_default = getattr(self, name) in (getattr(TaskConfig, name), None)
            require(is_default, f"{name} does not apply to a baseline")
        require(
            self.has_loop or not self.in_loop,
            "this baseline is plain offline RL, and takes no ladder, target or stand_in. Judge its "
            "policy.npz with scripts/verify.py --policy",
        )
        super().__post_init__()
