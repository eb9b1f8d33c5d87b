"""Render a policy's episode. Import this before MuJoCo, which picks its renderer on import."""

import ctypes.util
import os
import sys
from typing import Any

# MuJoCo's default renderer needs a screen.
if sys.platform == "linux" and "DISPLAY" not in os.environ and ctypes.util.find_library("OSMesa"):
    os.environ.setdefault("MUJOCO_GL", "osmesa")

import numpy as np

from uarl.datasets.simulation.parameters import Physics
from uarl.datasets.simulation.policy import Policy
from uarl.datasets.simulation.simulator import Simulator
from uarl.datasets.storage.dataset import flatten_observation

FRAMES_PER_SECOND = 20


def can_render() -> bool:
    has_renderer = sys.platform != "linux" or {"DISPLAY", "MUJOCO_GL"} & set(os.environ)
    return bool(has_renderer) and os.environ.get("MUJOCO_GL") not in ("disable", "disabled", "off")


def select_tracking_camera(simulator: Simulator) -> None:
    """Gymnasium's default camera does not move, so a running robot leaves the image."""
    if renderer := getattr(simulator.core, "mujoco_renderer", None):
        model = simulator.core.model
        if "track" in [model.camera(index).name for index in range(model.ncam)]:
            renderer.camera_id = model.camera("track").id


def render_episode(
    env_id: str, policy: Policy, physics: Physics, seed: int, max_steps: int, **env_options: Any
) -> tuple[np.ndarray, float]:
    """The frames, and how many of them make a second."""
    simulator = Simulator(env_id, render_mode="rgb_array", **env_options)
    select_tracking_camera(simulator)
    observation = simulator.reset(physics, seed)
    rate = simulator.env.metadata.get("render_fps", FRAMES_PER_SECOND)
    stride, frames = max(1, round(rate / FRAMES_PER_SECOND)), []
    controller = policy.start_episodes(1, np.random.default_rng(seed))
    for step in range(max_steps):
        if step % stride == 0:
            frames.append(simulator.env.render())
        action = controller(flatten_observation(observation)[None].astype(np.float32), np.arange(1))
        observation, _, terminated, truncated, _ = simulator.step(action[0])
        if terminated or truncated:
            break
    simulator.env.close()
    return np.array(frames), rate / stride
