"""What a run has done so far: the records that checkpoint.pt and result.json store."""

from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any

from uarl.datasets.gate.verdict import Verdict
from uarl.datasets.simulation.distribution import Ranges

if TYPE_CHECKING:
    import torch

JSON_KEYS = {"mean_return": "return", "fingerprint": "probe"}  # where they differ from the field


@dataclass(frozen=True)
class Validation:
    """One policy's results on validation episodes."""

    step: int  # the stage's online updates before it; 0 is the starting policy
    episodes: int
    mean_return: float
    failure_rate: float


@dataclass(frozen=True)
class OnlineSummary:
    updates: int
    samples: int
    stop_reason: str  # "plateau", "budget" or "widening"
    at_target: bool  # whether it trained in the identified system, else over the level's range
    start: Validation
    selected: Validation

    @staticmethod
    def from_json(record: dict[str, Any]) -> "OnlineSummary":
        validations: dict[str, Any] = {
            key: Validation(**record[key]) for key in ("start", "selected")
        }
        return OnlineSummary(**record | validations)


@dataclass
class StageResult:
    mean_return: float  # over the `trained` range, or at the target if `online.at_target`
    normalized_score: float | None
    level: int
    trained: Ranges | None  # None if the training data's physics could not be identified
    samples: int | None  # simulator steps in the nominal and repulsive data
    behavior_return: float
    threshold: float
    variance: dict[str, list[float]]  # episode scores: calibration, inside, shifted and target
    fingerprint: list[float]
    auroc: float | None = None
    tpr: float | None = None
    fpr: float | None = None
    verdict: Verdict | None = None
    online: OnlineSummary | None = None

    @property
    def failed_checks(self) -> set[str]:
        return set(self.verdict.failed_checks if self.verdict else ())

    def to_json(self) -> dict[str, Any]:
        record = {
            JSON_KEYS.get(each.name, each.name): getattr(self, each.name) for each in fields(self)
        }
        record["online"] = self.online and asdict(self.online)
        return record | (self.verdict.to_json() if self.verdict else {})

    @staticmethod
    def from_json(record: dict[str, Any]) -> "StageResult":
        """Raises TypeError for an unknown or missing key."""
        verdict_keys = {"verdict", "reasons", *(each.name for each in fields(Verdict))}
        names = {key: name for name, key in JSON_KEYS.items()}
        values = {names.get(key, key): record[key] for key in record.keys() - verdict_keys}
        if values.get("online"):
            values["online"] = OnlineSummary.from_json(values["online"])
        return StageResult(**values, verdict=record["verdict"] and Verdict.from_json(record))


@dataclass
class Progress:
    stages: list[StageResult] = field(default_factory=list)
    metrics: list[dict[str, float]] = field(default_factory=list)  # the rows of metrics.jsonl
    update_count: int = 0
    step: int = 0  # updates in the current stage
    replay_weights: "torch.Tensor | None" = None  # balanced replay's cumulative probabilities
    timed_updates: int = 0
    timed_seconds: float = 0.0
    replay: dict[str, Any] | None = None  # the algorithm's online replay: tensors and lists
    online: dict[str, Any] | None = None  # from `OnlineStage.get_state`, within an online stage
