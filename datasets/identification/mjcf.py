"""Write a task's MJCF with other parameter values."""

import copy
import math
import warnings
from pathlib import Path

import mujoco
import numpy as np

from uarl.datasets.simulation.parameters import MODEL_FIELDS, Physics, get_field
from uarl.datasets.simulation.simulator import Simulator
from uarl.datasets.storage.errors import require
from uarl.datasets.storage.files import write_atomically


def save_model(simulator: Simulator, physics: Physics, path: Path) -> None:
    """`action_delay` is rounded to whole physics steps, and added to each actuator's `delay`."""
    source = Path(getattr(simulator.core, "fullpath", ""))
    message = f"save_model: env {simulator.env_id} has no MJCF file at its `fullpath`"
    require(simulator.space and source.is_file(), message)
    assert simulator.space is not None
    model = copy.copy(simulator.space.nominal_model)
    simulator.space.apply_physics(model, physics)
    with warnings.catch_warnings(action="ignore"):  # HalfCheetah uses the deprecated `settotalmass`
        spec = mujoco.MjSpec.from_file(str(source))
        spec.compile()
    _copy_parameters(model, spec)
    if substeps := round(physics.get("action_delay", 0) / model.opt.timestep):
        for actuator in spec.actuators:
            actuator.delay += substeps * model.opt.timestep
            actuator.nsample = math.ceil(actuator.delay / model.opt.timestep) + 2
    # Assets keep their location, so that the file loads from any directory.
    if spec.meshes or spec.hfields or any(texture.file for texture in spec.textures):
        spec.meshdir, spec.texturedir = (
            str(source.parent.resolve() / each) for each in (spec.meshdir, spec.texturedir)
        )
    spec.compile()
    text = spec.to_xml()

    saved = mujoco.MjModel.from_xml_string(text)
    for field in (*MODEL_FIELDS, "body_pos", "geom_size", "actuator_gear", "opt.timestep"):
        expected, actual = get_field(model, field), get_field(saved, field)
        is_equal = expected.shape == actual.shape and np.allclose(actual, expected, 1e-4, 1e-7)
        require(
            is_equal, f"save_model: env {simulator.env_id} changes {field} after loading {source}"
        )
    write_atomically(path, text.encode())


def _copy_parameters(model: mujoco.MjModel, spec: mujoco.MjSpec) -> None:
    spec.compiler.settotalmass = -1
    spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_AUTO
    spec.option.gravity, spec.option.viscosity = model.opt.gravity, model.opt.viscosity
    for body in spec.bodies[1:]:
        source = model.body(body.id)
        body.explicitinertial, body.fullinertia = True, [np.nan] * 6
        body.mass, body.inertia = source.mass[0], source.inertia
        body.ipos, body.iquat = source.ipos, source.iquat
    for joint in spec.joints:
        dof = model.jnt_dofadr[joint.id]
        joint.damping[0], joint.stiffness[0] = model.dof_damping[dof], model.jnt_stiffness[joint.id]
        joint.armature, joint.frictionloss = model.dof_armature[dof], model.dof_frictionloss[dof]
        is_in_degrees = spec.compiler.degree and joint.type != mujoco.mjtJoint.mjJNT_SLIDE
        if model.jnt_limited[joint.id]:
            joint.range = (np.degrees if is_in_degrees else np.array)(model.jnt_range[joint.id])
    for geom in spec.geoms:
        geom.friction, geom.margin = model.geom_friction[geom.id], model.geom_margin[geom.id]
    for pair in spec.pairs:
        pair.friction, pair.margin = model.pair_friction[pair.id], model.pair_margin[pair.id]
    for actuator in spec.actuators:
        source = model.actuator(actuator.id)
        actuator.gainprm, actuator.biasprm = source.gainprm, source.biasprm
        actuator.forcerange, actuator.forcelimited = source.forcerange, int(source.forcelimited[0])
