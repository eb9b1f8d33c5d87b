"""A small position-controlled quadruped, for benchmarks and tests: `ENV_ID`.

Unlike Gymnasium's tasks it has servos, a keyframe pose, Gaussian reset noise, explicit contact
pairs, and actions that its `step` scales and offsets.
"""

import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv

ENV_ID = "uarl.scripts.servo_quadruped:ServoQuadruped-v0"
LEGS = {"fl": "0.16 0.1 0", "fr": "0.16 -0.1 0", "rl": "-0.16 0.1 0", "rr": "-0.16 -0.1 0"}
LEG = """<body name="{0}_thigh" pos="{1}"><joint name="{0}_hip" range="-0.3 1.4"/>
  <geom type="capsule" fromto="0 0 0 0 0 -0.13" size="0.018" mass="0.3"/>
  <body name="{0}_shin" pos="0 0 -0.13"><joint name="{0}_knee" range="-1.9 -0.3"/>
    <geom name="{0}_foot" type="capsule" fromto="0 0 0 0 0 -0.13" size="0.014" mass="0.15"/>
  </body></body>"""
PAIR = '<pair name="{0}" geom1="floor" geom2="{0}_foot" condim="3" friction="0.8 0.8"/>'
SERVOS = '<position name="{0}_hip" joint="{0}_hip"/><position name="{0}_knee" joint="{0}_knee"/>'
MODEL = f"""<mujoco><compiler angle="radian"/><option timestep="0.004" integrator="implicitfast"/>
<default><joint axis="0 1 0" damping="0.2" armature="0.01"/><geom contype="0" conaffinity="0"/>
  <position kp="20" ctrlrange="-2.2 2.2" forcerange="-8 8"/></default>
<worldbody><geom name="floor" type="plane" size="0 0 1"/>
  <body name="torso" pos="0 0 0.25"><freejoint/><geom type="box" size="0.18 0.08 0.04" mass="3.9"/>
  {"".join(LEG.format(*leg) for leg in LEGS.items())}</body></worldbody>
<contact>{"".join(map(PAIR.format, LEGS))}</contact>
<actuator>{"".join(map(SERVOS.format, LEGS))}</actuator>
<keyframe><key qpos="0 0 0.245 1 0 0 0 {"0.5 -1 " * 4}" ctrl="{"0.5 -1 " * 4}"/></keyframe>
</mujoco>"""


class ServoQuadruped(MujocoEnv):
    def __init__(self, **kwargs: Any) -> None:
        observation_space = gym.spaces.Box(-np.inf, np.inf, (27,), np.float64)
        self.directory = tempfile.TemporaryDirectory()  # MujocoEnv reads its model from a file
        Path(self.directory.name, "model.xml").write_text(MODEL)
        super().__init__(f"{self.directory.name}/model.xml", 5, observation_space, **kwargs)
        self.action_space = gym.spaces.Box(-1, 1, (8,))

    def get_observation(self) -> np.ndarray:
        return np.r_[self.data.qpos[2:], self.data.qvel]

    def reset_model(self) -> np.ndarray:
        self.data.ctrl[:] = self.model.key_ctrl[0]
        noise = np.r_[np.zeros(7), self.np_random.normal(0, 0.02, 8)]
        self.set_state(self.model.key_qpos[0] + noise, self.np_random.normal(0, 0.02, 14))
        return self.get_observation()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        self.do_simulation(self.model.key_ctrl[0] + 0.5 * action, self.frame_skip)
        has_fallen = bool(self.data.qpos[2] < 0.1)
        return self.get_observation(), 1 + self.data.qvel[0], has_fallen, False, {}


if "ServoQuadruped-v0" not in gym.registry:
    gym.register("ServoQuadruped-v0", ServoQuadruped, max_episode_steps=500)
