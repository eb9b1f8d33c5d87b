"""Limb lengths. They are tested to diagnose a wrong model, and are never identified or trained."""

from functools import partial
from typing import Any

import mujoco
import numpy as np

from uarl.datasets.simulation.parameters import Parameter

GEOMETRY_FIELDS = ("body_pos", "geom_pos")


def _translate(
    field: str, index: Any, vector: np.ndarray, model: mujoco.MjModel, factor: float
) -> None:
    getattr(model, field)[index] += (factor - 1) * vector


def _get_anchor(model: mujoco.MjModel, body: int) -> np.ndarray:
    """The position of the first joint of `body`, in its own frame."""
    return model.jnt_pos[model.body_jntadr[body]] if model.body_jntnum[body] else np.zeros(3)


def make_geometry_parameters(model: mujoco.MjModel) -> list[Parameter]:
    """Multipliers on the distance from each joint to its parent's, and from each last link's
    joint to its geoms."""
    parameters = []
    for body in np.flatnonzero(model.body_parentid > 0).tolist():
        parent, anchor = model.body_parentid[body], np.zeros(3)
        mujoco.mju_rotVecQuat(anchor, _get_anchor(model, body), model.body_quat[body])
        parent_anchor = _get_anchor(model, parent) * (model.body_parentid[parent] > 0)
        limbs: list[tuple[str, Any, np.ndarray]] = [
            ("body_pos", body, model.body_pos[body] + anchor - parent_anchor)
        ]
        if body not in model.body_parentid:
            geoms = np.flatnonzero(model.geom_bodyid == body)
            limbs.append(("geom_pos", geoms, model.geom_pos[geoms] - _get_anchor(model, body)))
        for field, index, vector in limbs:
            if vector.any():
                name = f"{field}/{model.body(body).name or body}"
                parameters.append(Parameter(name, 1, 1, partial(_translate, field, index, vector)))
    return parameters
