"""Swing a pendubot up within five seconds, and keep it there for five more."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv


class Pendubot(MujocoEnv):
    def __init__(self, frame_skip: int = 10, **kwargs: Any) -> None:  # 50 Hz
        observations = gym.spaces.Box(-np.inf, np.inf, (6,), np.float64)
        model_path = str(Path(__file__).with_name("pendubot.xml"))
        super().__init__(model_path, frame_skip, observations, **kwargs)
        torque = np.float32([5, 0.5])  # the elbow's motor is only for friction
        self.action_space = gym.spaces.Box(-torque, torque)

    def get_observation(self) -> np.ndarray:
        return np.r_[np.cos(self.data.qpos), np.sin(self.data.qpos), self.data.qvel]

    def reset_model(self) -> np.ndarray:
        self.set_state(*self.np_random.uniform(-0.01, 0.01, (2, 2)))
        return self.get_observation()

    def step(self, action: np.ndarray) -> tuple:
        self.do_simulation(action, self.frame_skip)
        height = -np.cos(self.data.qpos.cumsum()) @ [0.4, 0.6]  # of the tip, from -1 to 1
        speed = np.linalg.norm(self.data.qvel)
        reward = (1 + height) / 2 + np.exp(8 * (height - 1) - speed / 4)
        has_failed = speed > 30 or (self.data.time > 5 and height < 0.9)
        return self.get_observation(), reward, bool(has_failed), False, {}


gym.register("Pendubot-v0", Pendubot, max_episode_steps=500)
