"""Record a run's behaviour policy and trained policy side by side, at the target's physics.

    python scripts/animate.py --run DIR

Writes comparison.gif in the run's directory. The report calls this where rendering is available.
"""

from uarl.scripts.rendering import can_render, render_episode  # isort: skip

import json
from dataclasses import dataclass
from pathlib import Path

import imageio.v3 as imageio
import numpy as np

from uarl.datasets.experiment.options import run_script
from uarl.datasets.experiment.policy_files import find_final_policy, find_policy_file
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.errors import require
from uarl.datasets.storage.files import write_atomically

SECONDS, PIXELS = 4, 240


@dataclass
class Config:
    run: str  # a finished run's directory


def main(config: Config) -> None:
    directory = Path(config.run).expanduser()
    require(can_render(), "with no screen an animation needs OSMesa: apt install libosmesa6")
    paths = find_policy_file(directory, "behavior"), find_final_policy(directory)
    require(all(paths), f"run {directory} needs a stored behaviour policy and a final policy")
    result = json.loads((directory / "result.json").read_bytes())
    require(result["physics"], f"run {directory} has no target")
    physics = {name: each["value"] for name, each in result["physics"]["parameters"].items()}
    simulator, clips = get_simulator(result["env"]), []
    step_count = min(round(SECONDS / simulator.control_period), simulator.horizon)
    for path in paths:
        policy = load_policy(str(path), simulator).make_deterministic()
        size = {"width": PIXELS, "height": PIXELS}
        frames, rate = render_episode(result["env"], policy, physics, 0, step_count, **size)
        clips.append(frames)
    indices = np.arange(max(map(len, clips)))  # the shorter clip stays on its last frame
    frames = np.concatenate([clip.take(indices, 0, mode="clip") for clip in clips], axis=2)
    content = imageio.imwrite("<bytes>", frames, extension=".gif", duration=1000 / rate, loop=0)
    write_atomically(directory / "comparison.gif", content)


if __name__ == "__main__":
    run_script(main, Config, __doc__)
