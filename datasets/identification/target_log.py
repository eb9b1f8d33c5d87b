"""Load a log from the real system, as transitions or as hardware recordings, and identify it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from uarl.datasets.identification.identify import identify_physics
from uarl.datasets.identification.multi_step import identify_recordings
from uarl.datasets.identification.result import Identification
from uarl.datasets.simulation.log_replay import load_log
from uarl.datasets.simulation.recording_replay import measure_control_map, replay_recordings
from uarl.datasets.simulation.recordings import Recording, load_recordings, load_state_arrays
from uarl.datasets.simulation.simulator import Simulator
from uarl.datasets.simulation.state_map import get_state_map
from uarl.datasets.storage.dataset import Dataset
from uarl.datasets.storage.errors import require
from uarl.datasets.storage.files import compute_digest
from uarl.datasets.storage.tables import holds_recordings, list_array_names


@dataclass(frozen=True)
class TargetLog:
    transitions: Dataset  # replayed from `recordings`, if there are any
    recordings: list[Recording] = field(default_factory=list)

    def identify(self, env_id: str, thread_count: int) -> Identification:
        if self.recordings:
            return identify_recordings(env_id, self.recordings, thread_count, with_scenarios=True)
        return identify_physics(env_id, self.transitions, thread_count)

    def compute_digest(self) -> str:
        digest = self.transitions.compute_digest()
        arrays = [x for each in self.recordings for x in (each.times, each.qpos, each.ctrl)]
        return compute_digest(digest, *arrays) if arrays else digest


def find_recordings(name: str, columns: dict[str, Any], simulator: Simulator) -> list[Recording]:
    """The recordings in `name`, or none if its transitions are to be identified as they are."""
    if columns or holds_recordings(name):
        require(simulator.space, f"{name}: recordings need a MuJoCo --env")
        return load_recordings(name, columns, simulator.core.model)
    path = Path(name).expanduser()
    if (
        "qpos" not in list_array_names(path)
        or not simulator.space
        or get_state_map(simulator.env_id)
    ):
        return []
    log, control_map = load_log(name, simulator), measure_control_map(simulator)
    qpos, qvel = load_state_arrays(path, simulator.core.model, len(log))
    controls = log.actions @ control_map.matrix + control_map.offset
    return [
        Recording(
            path.name,
            simulator.control_period * np.arange(len(rows)),
            qpos[rows],
            None if qvel is None else qvel[rows],
            controls[rows],
        )
        for rows in log.get_episode_rows()
    ]


def load_target_log(name: str, columns: dict[str, Any], simulator: Simulator) -> TargetLog:
    if recordings := find_recordings(name, columns, simulator):
        return TargetLog(replay_recordings(simulator, recordings), recordings)
    return TargetLog(load_log(name, simulator))
