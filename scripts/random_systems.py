"""Random changes to a true system, each with the parameter value that UARL should report."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from uarl.datasets.simulation.policy import Policy
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.dataset import Dataset
from uarl.scripts.servo_quadruped import ENV_ID as QUADRUPED
from uarl.scripts.true_system import ActionFunction, Edit, TrueSystem, make_plain_env

LOCOMOTION_TASKS = ("Ant-v4", "HalfCheetah-v4", "Hopper-v4", "Swimmer-v4", "Walker2d-v4")
CHANGE_KINDS = (
    *("mass", "friction", "gravity", "action_delay", "body_mass", "body_inertia", "body_ipos"),
    *("dof_damping", "dof_armature", "dof_frictionloss", "jnt_range"),
    *("actuator_gainprm", "actuator_forcerange"),
)


@dataclass(frozen=True)
class Change:
    name: str
    value: float
    edits: tuple[Edit, ...] = ()
    delay_substeps: int = 0


def get_multiplier_edits(kind: str, factor: float) -> tuple[Edit, ...]:
    """Multiply the whole system's `mass`, `friction` or `gravity`."""
    entries: dict[str, dict[str, Any]] = {
        "mass": {"body_mass": None, "body_inertia": None},
        "friction": {
            "geom_friction": np.s_[:, 0],
            "pair_friction": np.s_[:, :2],
            "viscosity": None,
        },
        "gravity": {"gravity": None},
    }
    return tuple(Edit(name, index, factor) for name, index in entries[kind].items())


def sample_change(
    env_id: str, kind: str, rng: np.random.Generator, size: float = 1.0
) -> Change | None:
    """A change of 10% to 50% times `size`, or more for a weak parameter. None if it is inert."""
    model = make_plain_env(env_id).unwrapped.model
    magnitude, is_swimmer = size * rng.uniform(0.1, 0.5), "Swimmer" in env_id
    factor = (1 + magnitude) ** rng.choice([-1, 1])
    actuator = int(rng.integers(model.nu))
    joint = model.joint(model.actuator_trnid[actuator, 0])
    dof, motor_name = int(joint.dofadr[0]), model.actuator(actuator).name or joint.name
    body = model.body(int(rng.choice([1, *model.jnt_bodyid[model.actuator_trnid[:, 0]]])))
    body_name = body.name or str(body.id)
    max_force = model.actuator_forcerange[actuator, 1] or 1.0

    if kind in ("mass", "friction") or (kind == "gravity" and not is_swimmer):
        return Change(kind, factor, get_multiplier_edits(kind, factor))
    if kind == "action_delay":
        substeps = int(rng.integers(1, max(2, round(7 * size))))
        return Change(kind, substeps * model.opt.timestep, (), substeps)
    if kind in ("body_mass", "body_inertia"):
        value = float(getattr(model, kind)[body.id].mean() * factor)
        return Change(f"{kind}/{body_name}", value, (Edit(kind, body.id, factor),))
    if kind == "body_ipos":
        shift = 0.1 * (factor - 1)
        return Change(
            f"{kind}/{body_name}/x", body.ipos[0] + shift, (Edit(kind, (body.id, 0), 1, shift),)
        )
    if kind in ("dof_damping", "dof_armature"):
        nominal = getattr(model, kind)[dof]
        value = nominal * factor**2 if nominal else 10 * magnitude
        return Change(f"{kind}/{joint.name}", value, (Edit(kind, dof, 0, value),))
    if kind == "dof_frictionloss":
        value = 0.1 * magnitude * max_force * model.actuator_gear[actuator, 0]
        return Change(f"{kind}/{joint.name}", value, (Edit(kind, dof, 0, value),))
    if kind == "jnt_range":
        side = int(rng.integers(2))
        shift = (1 - 2 * side) * 0.3 * magnitude * np.ptp(joint.range)
        name = f"{kind}/{joint.name}/{('lower', 'upper')[side]}"
        return Change(
            name, joint.range[side] + shift, (Edit("jnt_range", (joint.id, side), 1, shift),)
        )
    if kind == "actuator_gainprm":
        edits = Edit(kind, (actuator, 0), factor), Edit("actuator_biasprm", (actuator, 1), factor)
        return Change(f"{kind}/{motor_name}", model.actuator_gainprm[actuator, 0] * factor, edits)
    if kind == "actuator_forcerange":
        value = max_force / (1 + magnitude)
        limits = [
            Edit(kind, (actuator, side), 0, sign * value) for side, sign in enumerate((-1, 1))
        ]
        return Change(
            f"{kind}/{motor_name}", value, (*limits, Edit("actuator_forcelimited", actuator, 0, 1))
        )
    return None


def sample_changes(
    env_id: str, count: int, rng: np.random.Generator, size: float = 1.0
) -> list[Change]:
    """`count` changes of distinct kinds."""
    changes = (
        sample_change(env_id, str(kind), rng, size) for kind in rng.permutation(CHANGE_KINDS)
    )
    return [change for change in changes if change][:count]


def sample_limb(env_id: str, rng: np.random.Generator) -> tuple[int, float]:
    """An actuated link, and a factor of 3% to 20% on its length.

    Swimmer's last link touches nothing, so its length only moves its centre of mass.
    It is left out.
    """
    model = make_plain_env(env_id).unwrapped.model
    bodies = model.jnt_bodyid[model.actuator_trnid[: 1 if "Swimmer" in env_id else None, 0]]
    return int(rng.choice(bodies)), float((1 + rng.uniform(0.03, 0.2)) ** rng.choice([-1, 1]))


def make_system(env_id: str, changes: list[Change]) -> TrueSystem:
    edits = [
        edit
        for change in sorted(changes, key=lambda each: "/" not in each.name)
        for edit in change.edits
    ]
    return TrueSystem(
        env_id, tuple(edits), delay_substeps=sum(each.delay_substeps for each in changes)
    )


def make_action_function(policy: Policy, seed: int) -> ActionFunction:
    """`policy` must have no internal state."""
    controller = policy.start_episodes(0, np.random.default_rng(seed))
    return lambda observations: controller(observations, np.arange(len(observations)))


def get_logging_policy(env_id: str) -> Policy:
    return load_policy("random" if env_id == QUADRUPED else "expert", get_simulator(env_id))


def record_log(system: TrueSystem, policy: Policy, episode_count: int, seed: int) -> Dataset:
    arrays = system.run_episodes(make_action_function(policy, seed), episode_count, seed)
    return Dataset(**{k: v if v.dtype == bool else v.astype("f") for k, v in arrays.items()})  # type: ignore[arg-type]


@cache
def _get_observation_std(env_id: str) -> np.ndarray:
    return record_log(TrueSystem(env_id), get_logging_policy(env_id), 2, 0).observations.std(0)


def add_sensor_noise(system: TrueSystem, fraction: float) -> TrueSystem:
    """Noise of `fraction` of each column's standard deviation, which the policy also receives."""
    return replace(system, sensor_noise_std=fraction * _get_observation_std(system.env_id))
