"""The named physical parameters of a MuJoCo model.

`mass`, `friction`, `gravity` and `contact_margin` are multipliers. A name of the form
`field/element` takes a value in MuJoCo's units, which the multipliers then apply to.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import mujoco
import numpy as np

Physics = dict[str, float]  # an omitted parameter keeps its nominal value
Modifier = Callable[[mujoco.MjModel, float], None]

MULTIPLIERS = ("mass", "friction", "gravity")
GLOBAL_NAMES = (*MULTIPLIERS, "noise", "action_delay", "contact_margin")
ELEMENT_FIELDS = (
    *("body_mass", "body_inertia", "body_ipos"),
    *("dof_damping", "dof_armature", "dof_frictionloss", "jnt_stiffness", "jnt_range"),
    *("actuator_gainprm", "actuator_forcerange", "geom_friction", "pair_friction"),
)
MODEL_FIELDS = (  # all that a modifier writes
    *ELEMENT_FIELDS,
    *("actuator_biasprm", "actuator_forcelimited", "geom_margin", "pair_margin"),
    *("opt.gravity", "opt.viscosity"),
)
MAX_ACTION_DELAY = 1.0  # seconds


@dataclass(frozen=True)
class Parameter:
    name: str
    nominal: float
    scale: float  # the size of a 100% change: `nominal`, unless that is zero or signed
    modifier: Modifier | None = None  # None where the value is not stored in the model
    lower: float = 0.0
    upper: float = math.inf
    is_logarithmic: bool = True  # it is positive, and varies by factors

    @property
    def field(self) -> str:
        return self.name.partition("/")[0]

    @property
    def is_limit(self) -> bool:
        """It has no effect until it is reached."""
        return self.field in ("jnt_range", "actuator_forcerange")

    def encode(self, value: float) -> float:
        """The dimensionless offset of `value` from `nominal`."""
        if self.is_logarithmic:
            return math.log(max(value / self.nominal, 1e-12))
        return (value - self.nominal) / self.scale

    def decode(self, offset: float) -> float:
        if self.is_logarithmic:
            return min(self.nominal * math.exp(min(offset, 30)), self.upper)
        return float(min(max(self.nominal + self.scale * offset, self.lower), self.upper))


class ParameterSpace:
    """The parameters of `model`, whose present values become the nominal ones."""

    def __init__(self, model: mujoco.MjModel, control_period: float) -> None:
        self.nominal_model = model = copy.copy(model)
        self._scratch_data = mujoco.MjData(model)
        records = [
            Parameter("action_delay", 0, control_period, None, 0, MAX_ACTION_DELAY, False),
            *_iterate_body_parameters(model),
            *_iterate_joint_parameters(model),
            *_iterate_actuator_parameters(model),
            *_iterate_contact_parameters(model),
        ]
        multipliers = [_scale_mass, _scale_friction, _scale_gravity]
        self.parameters = {
            name: Parameter(name, 1, 1, modifier)
            for name, modifier in zip(MULTIPLIERS, multipliers)
        }
        if model.geom_margin.any() or model.pair_margin.any():
            self.parameters["contact_margin"] = Parameter(
                "contact_margin", 1, 1, _scale_margin, is_logarithmic=False
            )
        self.parameters |= {record.name: record for record in records}

    def apply_physics(self, model: mujoco.MjModel, physics: Physics) -> None:
        """Reset `model` to nominal and then modify it, so that changes never compound."""
        for field in MODEL_FIELDS:
            if field == "opt.viscosity":
                model.opt.viscosity = self.nominal_model.opt.viscosity
            else:
                get_field(model, field)[...] = get_field(self.nominal_model, field)
        for name in sorted(physics, key=lambda name: name in GLOBAL_NAMES):  # multipliers last
            parameter = self.parameters.get(name)
            if parameter and parameter.modifier and physics[name] != parameter.nominal:
                parameter.modifier(model, physics[name])
        mujoco.mj_setConst(model, self._scratch_data)


def get_field(model: mujoco.MjModel, field: str) -> np.ndarray:
    return np.asarray(attrgetter(field)(model))


def get_joint_name(model: mujoco.MjModel, joint: int) -> str:
    return model.joint(joint).name or str(joint)


def get_actuator_name(model: mujoco.MjModel, actuator: int) -> str:
    """An unnamed actuator takes its joint's name, unless another actuator drives that joint."""
    joint = model.actuator_trnid[actuator, 0]
    is_on_joint = model.actuator_trntype[actuator] == mujoco.mjtTrn.mjTRN_JOINT
    is_unique = is_on_joint and np.sum(model.actuator_trnid[:, 0] == joint) == 1
    return model.actuator(actuator).name or (is_unique and model.joint(joint).name) or str(actuator)


def _scale_mass(model: mujoco.MjModel, factor: float) -> None:
    model.body_mass[:] *= factor
    model.body_inertia[:] *= factor


def _scale_friction(model: mujoco.MjModel, factor: float) -> None:
    model.geom_friction[:, 0] *= factor  # a contact takes the larger of its two geoms' values
    model.pair_friction[:, :2] *= factor
    model.opt.viscosity *= factor  # Swimmer's only friction


def _scale_gravity(model: mujoco.MjModel, factor: float) -> None:
    model.opt.gravity[:] *= factor


def _scale_margin(model: mujoco.MjModel, factor: float) -> None:
    """MuJoCo adds two geoms' margins. Version 2 took the larger, which `factor=0.5` reproduces."""
    model.geom_margin[:] *= factor
    model.pair_margin[:] *= factor


def _set_entries(field: str, index: Any, pattern: Any, model: mujoco.MjModel, value: float) -> None:
    get_field(model, field)[index] = value * pattern


def _make_magnitude(
    model: mujoco.MjModel, field: str, element: str, index: Any, scale_at_zero: float = 1.0
) -> Parameter:
    """A non-negative parameter: the mean of the entries at `index`, which keep their ratios."""
    entries = get_field(model, field)[index]
    nominal = float(np.mean(entries))
    modifier = partial(_set_entries, field, index, entries / nominal if nominal else 1.0)
    name, scale = f"{field}/{element}", nominal or float(scale_at_zero)
    return Parameter(name, nominal, scale, modifier, is_logarithmic=nominal > 0)


def _make_coordinate(
    model: mujoco.MjModel, field: str, element: str, index: Any, scale: float
) -> Parameter:
    nominal, modifier = (
        float(get_field(model, field)[index]),
        partial(_set_entries, field, index, 1),
    )
    return Parameter(
        f"{field}/{element}", nominal, float(scale), modifier, -math.inf, math.inf, False
    )


def _iterate_body_parameters(model: mujoco.MjModel) -> Iterator[Parameter]:
    for body in np.flatnonzero((model.body_mass > 0) & (model.body_weldid > 0)):
        name = model.body(body).name or str(body)
        yield _make_magnitude(model, "body_mass", name, body)
        yield _make_magnitude(model, "body_inertia", name, body)
        length = math.sqrt(12 * model.body_inertia[body].max() / model.body_mass[body])  # of a rod
        for axis, label in enumerate("xyz"):
            if not model.body_simple[body]:  # MuJoCo compiles these with no inertial offset
                yield _make_coordinate(model, "body_ipos", f"{name}/{label}", (body, axis), length)


def _iterate_joint_parameters(model: mujoco.MjModel) -> Iterator[Parameter]:
    for joint in range(model.njnt):
        dofs, body = np.flatnonzero(model.dof_jntid == joint), model.jnt_bodyid[joint]
        is_planar_base = model.body_parentid[body] == 0 and model.body_jntnum[body] >= 3
        is_passive = not (model.dof_damping[dofs].any() or model.dof_armature[dofs].any())
        if len(dofs) == 6 or (is_planar_base and is_passive):
            continue
        name, inertia = get_joint_name(model, joint), model.dof_M0[dofs].mean()
        yield _make_magnitude(model, "dof_damping", name, dofs, inertia)  # a time constant of 1 s
        yield _make_magnitude(model, "dof_armature", name, dofs, inertia)
        yield _make_magnitude(model, "dof_frictionloss", name, dofs, 10 * inertia)
        if model.jnt_stiffness[joint]:
            yield _make_magnitude(model, "jnt_stiffness", name, joint)
        if model.jnt_limited[joint] and len(dofs) == 1:
            span = np.ptp(model.jnt_range[joint])
            for side, label in enumerate(("lower", "upper")):
                yield _make_coordinate(model, "jnt_range", f"{name}/{label}", (joint, side), span)


def _set_gain(actuator: int, model: mujoco.MjModel, gain: float) -> None:
    """A servo's feedback coefficient in `biasprm` is its negated gain, and follows it."""
    feedback = model.actuator_biasprm[actuator, 1:3]
    feedback[np.flatnonzero(feedback == -model.actuator_gainprm[actuator, 0])[:1]] = -gain
    model.actuator_gainprm[actuator, 0] = gain


def _set_force_limit(actuator: int, nominal: float, model: mujoco.MjModel, limit: float) -> None:
    if model.actuator_forcelimited[actuator]:
        model.actuator_forcerange[actuator] *= limit / nominal
    elif limit < nominal:
        model.actuator_forcelimited[actuator] = True
        model.actuator_forcerange[actuator] = -limit, limit


def _iterate_actuator_parameters(model: mujoco.MjModel) -> Iterator[Parameter]:
    for actuator, gain in enumerate(model.actuator_gainprm[:, 0].tolist()):
        if model.actuator_gaintype[actuator] != mujoco.mjtGain.mjGAIN_FIXED or gain <= 0:
            continue
        name = get_actuator_name(model, actuator)
        yield Parameter(f"actuator_gainprm/{name}", gain, gain, partial(_set_gain, actuator))
        # An actuator with no force limit has the largest force that it can request as its nominal.
        controls = model.actuator_ctrlrange[actuator]
        is_servo = model.actuator_biasprm[actuator, 1:3].any()
        limit = gain * float((np.ptp(controls) if is_servo else np.abs(controls).max()) or 100)
        if model.actuator_forcelimited[actuator]:
            limit = float(np.abs(model.actuator_forcerange[actuator]).max())
        modifier = partial(_set_force_limit, actuator, limit)
        yield Parameter(f"actuator_forcerange/{name}", limit, limit, modifier)


def _iterate_contact_parameters(model: mujoco.MjModel) -> Iterator[Parameter]:
    for geom in np.flatnonzero(model.geom_contype | model.geom_conaffinity):
        yield _make_magnitude(model, "geom_friction", model.geom(geom).name or str(geom), (geom, 0))
    for pair in range(model.npair):
        name = model.pair(pair).name or str(pair)
        yield _make_magnitude(model, "pair_friction", name, (pair, slice(2)))
