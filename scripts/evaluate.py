"""Run a policy without sampling noise under any physics, and record it if asked.

python scripts/evaluate.py --run DIR --mass 7 --friction "[0.8, 1.2]" [--video walk.gif]
python scripts/evaluate.py --env Hopper-v4 --policy sac.zip --body_mass/torso 5 --action_delay 0.004
"""

from uarl.scripts.rendering import can_render, render_episode  # isort: skip

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import imageio.v3 as imageio
import numpy as np
import yaml

from uarl.datasets.experiment.config import Bounds, EpisodeCount, Seed, check_bounds
from uarl.datasets.experiment.options import run_script
from uarl.datasets.experiment.physics_options import PhysicsOptions
from uarl.datasets.experiment.policy_files import find_final_policy, list_run_files
from uarl.datasets.simulation.distribution import ParameterDistribution, format_ranges
from uarl.datasets.simulation.policy import Policy
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.rollout import count_cores, run_episodes
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.errors import require
from uarl.datasets.storage.files import check_outputs, write_json


@dataclass
class Config(PhysicsOptions):
    run: str | None = None  # a finished run's directory, in place of env and policy
    env: str | None = None  # a Gymnasium id
    policy: str | None = None  # a file, module:function, expert or medium
    episodes: EpisodeCount = 20
    seed: Seed = 0
    json: str | None = None  # also write the figures here
    video: str | None = None  # a .gif, or with the `video` extra an .mp4
    video_steps: Annotated[int, Bounds(1, 10_000)] = 300  # the most steps to record


def record_video(
    env_id: str, policy: Policy, distribution: ParameterDistribution, config: Config
) -> None:
    assert config.video is not None
    physics = distribution.sample(np.random.default_rng(config.seed)).physics
    frames, rate = render_episode(env_id, policy, physics, config.seed, config.video_steps)
    is_gif = config.video.endswith(".gif")
    timing: Any = {"duration": 1000 / rate, "loop": 0} if is_gif else {"fps": rate}
    imageio.imwrite(config.video, frames, **timing)
    print(f"Recorded {len(frames)} frames in {config.video}")


def check_video_support(video: str) -> None:
    require(video.endswith((".gif", ".mp4")), "video must end in .gif or .mp4")
    require(can_render(), "with no screen a video needs OSMesa: apt install libosmesa6")
    can_write = video.endswith(".gif") or importlib.util.find_spec("imageio_ffmpeg")
    require(can_write, "an .mp4 needs an extra: pip install '.[video]' in the checkout")


def main(config: Config) -> None:
    check_bounds(config)
    is_valid = not (config.env or config.policy) if config.run else config.env and config.policy
    require(is_valid, "give either --env and --policy, or --run")
    if config.video:
        check_video_support(config.video)
    env_id, policy_name, inputs = str(config.env), str(config.policy), []
    if config.run:
        directory = Path(config.run).expanduser()
        policy_name, inputs = str(find_final_policy(directory) or ""), list_run_files(directory)
        require(policy_name, f"run {directory} has no policy.npz: is it finished?")
        env_id = yaml.safe_load((directory / "config.yaml").read_bytes())["env"]
    check_outputs([config.json, config.video], [policy_name, *inputs])
    policy = load_policy(policy_name, get_simulator(env_id)).make_deterministic()
    distribution = config.make_distribution(env_id)
    rollouts = run_episodes(
        env_id, policy, distribution, config.episodes, [config.seed], count_cores()
    )
    returns, terminal_count = rollouts.get_returns(), int(rollouts.terminals.sum())
    print(
        f"{format_ranges(distribution.outer)}: return {returns.mean():.1f} (standard deviation "
        f"{returns.std():.1f}); {terminal_count} of {len(returns)} episodes terminated"
    )
    if config.json:
        write_json(
            config.json,
            {"return": returns.mean(), "returns": [*returns], "terminals": terminal_count},
        )
    if config.video:
        record_video(env_id, policy, distribution, config)


if __name__ == "__main__":
    run_script(main, Config, __doc__)
