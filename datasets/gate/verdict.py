"""The outcome of each check, and the verdict that follows from them."""

from dataclasses import asdict, dataclass, field
from typing import Any

from uarl.datasets.gate.statistics import Performance


@dataclass(frozen=True)
class Check:
    passed: bool | None  # None: not evaluated
    detail: str


@dataclass(frozen=True)
class PolicyFile:
    file: str
    sha256: str | None  # None for a built-in policy, such as `random`


@dataclass(frozen=True)
class Sweep:
    """The policy as one parameter moves from nominal to identified, with the others nominal."""

    values: list[float]
    failure_rates: list[float]
    returns: list[float]
    breaks_at: float | None  # the first of `values` at which the policy fails


@dataclass(frozen=True)
class Verdict:
    checks: dict[str, Check]
    policy: PolicyFile | None = None
    performance: Performance | None = None
    behavior: dict[str, float] | None = None  # its `return` and `termination_rate` at the target
    sensitivity: dict[str, Sweep] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)

    @property
    def failed_checks(self) -> list[str]:
        return [name for name, check in self.checks.items() if check.passed is False]

    @property
    def decision(self) -> str:
        return "hold" if self.failed_checks else "deploy"

    def to_json(self) -> dict[str, Any]:
        reasons = [f"{name}: {self.checks[name].detail}" for name in self.failed_checks]
        return {"verdict": self.decision, "reasons": reasons, **asdict(self)}

    @staticmethod
    def from_json(record: dict[str, Any]) -> "Verdict":
        policy, performance = record.get("policy"), record.get("performance")
        return Verdict(
            {name: Check(**check) for name, check in record["checks"].items()},
            policy and PolicyFile(**policy),
            performance and Performance(**performance),
            record.get("behavior"),
            {name: Sweep(**sweep) for name, sweep in record.get("sensitivity", {}).items()},
            record.get("advice", []),
        )
