"""A task for an MJCF file alone: it observes the state, acts on the controls and has no reward."""

from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv

CONTROL_PERIOD = 0.01  # seconds
EPISODE_STEPS = 1000


class ModelTask(MujocoEnv):
    def __init__(self, model_path: str, **kwargs: Any) -> None:
        super().__init__(model_path, 1, None, **kwargs)
        model = self.model
        self.frame_skip = max(round(CONTROL_PERIOD / model.opt.timestep), 1)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (model.nq + model.nv,), np.float64)
        is_limited = model.actuator_ctrllimited[:, None]
        bounds = np.where(is_limited, model.actuator_ctrlrange, [-np.inf, np.inf]).astype(
            np.float32
        )
        self.action_space = gym.spaces.Box(bounds[:, 0], bounds[:, 1])

    def reset_model(self) -> np.ndarray:
        if self.model.nkey:
            mujoco.mj_resetDataKeyframe(self.model, self.data, 0)
        mujoco.mj_forward(self.model, self.data)
        return self.state_vector()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        self.do_simulation(action, self.frame_skip)
        return self.state_vector(), 0.0, False, False, {}
