"""Action delay, applied to controls at the resolution of the physics substep."""

import math

import numpy as np


def delay_controls(timeline: np.ndarray, delays: np.ndarray, substep_count: int) -> np.ndarray:
    """The controls in effect during the last `substep_count` substeps of `timeline`.

    `timeline` is (rows, substeps, actuators), and `delays` is (rows,) in substeps. A fractional
    delay averages the two controls that share a substep.
    """
    delays = np.round(delays, 9)[:, None]
    whole = np.floor(delays).astype(int)
    indices = np.arange(timeline.shape[1] - substep_count, timeline.shape[1]) - whole
    rows, fraction = np.arange(len(timeline))[:, None], (delays - whole)[..., None]
    newer, older = timeline[rows, indices], timeline[rows, np.maximum(indices - 1, 0)]
    return newer + fraction * (older - newer)


class DelayLine:
    """The recent controls of each simulation, initially `controls`."""

    def __init__(self, controls: np.ndarray, max_delay: float) -> None:
        self.history = np.repeat(controls[:, None], math.ceil(max_delay) + 1, axis=1)

    @property
    def max_delay(self) -> int:
        return self.history.shape[1] - 1

    def reset_rows(self, indices: np.ndarray, controls: np.ndarray, max_delay: float) -> None:
        """Fill the history of `indices` with `controls`, and lengthen it to cover `max_delay`."""
        if (growth := math.ceil(max_delay) - self.max_delay) > 0:
            self.history = np.pad(self.history, [(0, 0), (growth, 0), (0, 0)], "edge")
        self.history[indices] = controls[:, None]

    def push_controls(
        self, indices: np.ndarray, controls: np.ndarray, delays: np.ndarray, substep_count: int
    ) -> np.ndarray:
        """Hold `controls` for `substep_count` substeps, and return the delayed controls."""
        held = np.repeat(controls[:, None], substep_count, axis=1)
        timeline = np.concatenate([self.history[indices], held], axis=1)
        self.history[indices] = timeline[:, substep_count:]
        return delay_controls(timeline, delays, substep_count)
