"""Recordings with a real robot's defects, simulated in plain MuJoCo."""

import mujoco
import numpy as np

ARM = """<mujoco><compiler angle="radian"/><option timestep="0.002" integrator="implicitfast"/>
<default><joint axis="0 1 0" damping="0.05" armature="0.005"/><geom contype="0"/></default>
<worldbody><body name="upper"><joint name="shoulder"/>
  <geom type="capsule" fromto="0 0 0 0 0 -0.3" size="0.02" mass="0.8"/>
  <body name="lower" pos="0 0 -0.3"><joint name="elbow"/>
    <geom type="capsule" fromto="0 0 0 0 0 -0.25" size="0.02" mass="0.4"/></body></body></worldbody>
<actuator><position name="shoulder" joint="shoulder" kp="6" kv="0.3"/>
  <position name="elbow" joint="elbow" kp="2" kv="0.05"/></actuator>
<keyframe><key qpos="0.3 -0.5" ctrl="0.3 -0.5"/></keyframe></mujoco>"""


def record_robot(model, seconds, amplitude, delay=0.0, seed=0, resolution=1e-4, stride=None):
    """Samples every 2 to 4 physics steps, with quantized positions and filtered velocities.

    `stride` fixes the number of steps."""
    rng, data, timestep = np.random.default_rng(seed), mujoco.MjData(model), model.opt.timestep
    mujoco.mj_resetDataKeyframe(model, data, 0)
    rest = data.ctrl.copy()
    frequencies, phases = rng.uniform(2, 14, (3, model.nu)), rng.uniform(0, 6, (3, model.nu))
    pending, rows, velocity = [rest] * round(delay / timestep), [], np.zeros(model.nv)
    while data.time < seconds:
        waves = np.sin(frequencies * data.time + phases).mean(0)
        control = rest + amplitude * min(data.time, 1) * waves
        velocity = 0.1 * velocity + 0.9 * data.qvel
        rows.append((data.time, np.round(data.qpos / resolution) * resolution, velocity, control))
        for _ in range(stride or rng.integers(2, 5)):
            pending.append(control)
            data.ctrl[:] = pending.pop(0)
            mujoco.mj_step(model, data)
    return dict(zip(("time", "qpos", "qvel", "ctrl"), map(np.array, zip(*rows))))


def weaken_servo(model, actuator, factor):
    model.actuator_gainprm[actuator, 0] *= factor
    model.actuator_biasprm[actuator, 1] *= factor


def format_csv(log, header="t,q1,q2,v1,v2,u1,u2"):
    rows = np.column_stack([*log.values()])
    return "".join(
        f"{line}\n" for line in (header, *(",".join(f"{x:.6f}" for x in row) for row in rows))
    )
