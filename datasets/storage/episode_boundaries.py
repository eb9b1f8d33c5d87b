"""Build a Dataset from flat arrays: find episode ends, and undo vector environments' layouts."""

from typing import Any

import numpy as np

from uarl.datasets.storage.dataset import Dataset
from uarl.datasets.storage.errors import require

Arrays = dict[str, np.ndarray]
MAX_INTERLEAVED_ENVS = 8192


def split_into_episodes(arrays: Arrays, metadata: dict[str, Any], horizon: int | None) -> Dataset:
    """`arrays` has every key of a Dataset, except perhaps `next_observations`."""
    if "format" not in metadata:  # not written by Dataset.save
        arrays = _deinterleave(arrays)
        if (is_autoreset := _find_autoreset_rows(arrays)).any():
            arrays = {key: array[~is_autoreset] for key, array in arrays.items()}
    observations, next_observations = arrays["observations"], arrays.get("next_observations")
    terminals, timeouts = arrays["terminals"], arrays["timeouts"]
    if not timeouts.any():
        timeouts = _find_unflagged_ends(observations, next_observations, terminals, horizon)
    timeouts[-1] = True
    timeouts &= ~terminals
    if next_observations is None:
        is_last = (terminals | timeouts)[:, None]
        next_observations = np.where(is_last, observations, np.roll(observations, -1, axis=0))
        metadata = metadata | {"last_next_unknown": True}
    arrays |= {"next_observations": next_observations, "timeouts": timeouts}
    return Dataset(**arrays, metadata=metadata)


def _deinterleave(arrays: Arrays) -> Arrays:
    """Reorder a buffer that was flattened from shape (time, env)."""
    observations, row_count = arrays["observations"][:20_000], len(arrays["observations"])
    max_stride = min(len(observations) // 4, MAX_INTERLEAVED_ENVS)
    if "next_observations" not in arrays:
        if row_count >= 200:
            _refuse_interleaved(
                observations, [k for k in range(2, max_stride) if row_count % k == 0]
            )
        return arrays
    next_observations = arrays["next_observations"][: len(observations)]

    def get_match_rate(stride: int) -> float:
        count = min(200, len(observations) - stride)
        return np.mean((next_observations[:count] == observations[stride:][:count]).all(1))

    if row_count < 8 or get_match_rate(1) > 0.25:
        return arrays
    env_count = next((k for k in range(2, max_stride + 1) if get_match_rate(k) > 0.5), None)
    if not env_count:
        return arrays
    order = np.argsort(np.arange(row_count) % env_count, kind="stable")
    has_timeouts, arrays = (
        arrays["timeouts"].any(),
        {k: array[order] for k, array in arrays.items()},
    )
    arrays["timeouts"] |= has_timeouts & (order >= row_count - env_count)
    return arrays


def _refuse_interleaved(observations: np.ndarray, strides: list[int]) -> None:
    """In a time series, some column changes little between consecutive rows."""
    varying = observations[:, observations.std(0) > 0]

    def get_roughness(stride: int) -> float:
        differences = np.abs(varying[stride:] - varying[:-stride])[:2000].mean(0)
        return float((differences / varying.std(0)).min(initial=np.inf))

    if strides and get_roughness(1) > 0.6:
        stride = min(strides, key=get_roughness)
        require(
            get_roughness(stride) >= get_roughness(1) / 2,
            f"its rows appear to interleave {stride} environments. Order them by environment and "
            "then by time, or add 'next_observations'",
        )


def _find_autoreset_rows(arrays: Arrays) -> np.ndarray:
    """After each episode, Gymnasium's vector environments emit one row that only resets."""
    observations, rewards = arrays["observations"], arrays["rewards"]
    is_candidate = np.r_[False, (arrays["terminals"] | arrays["timeouts"])[:-1]]
    rows = np.flatnonzero(is_candidate)
    if "next_observations" not in arrays:
        return is_candidate & (
            len(rows) > 2 and rewards[~is_candidate].all() and not rewards[rows].any()
        )
    next_observations = arrays["next_observations"]
    rows = rows[(observations[rows] == next_observations[rows - 1]).all(1) & (rewards[rows] == 0)]
    is_autoreset = np.zeros(len(observations), bool)
    if len(rows):
        # A recording cut into pieces also continues at each end, but does not jump there.
        usual_steps = np.abs(next_observations[:20_000] - observations[:20_000]).mean(0) + 1e-9
        jump = np.median(
            np.abs(next_observations[rows] - observations[rows]) / usual_steps, 0
        ).max()
        is_autoreset[rows] = jump > 4 or np.mean(rewards != 0) > 0.5
    return is_autoreset


def _find_unflagged_ends(
    observations: np.ndarray,
    next_observations: np.ndarray | None,
    terminals: np.ndarray,
    horizon: int | None,
) -> np.ndarray:
    if len(observations) < 2:
        return np.zeros(len(observations), bool)
    steps = np.abs(np.diff(observations, axis=0))
    scale = np.quantile(steps[:100_000], 0.75, axis=0)
    scale = np.where(scale > 0, scale, np.inf)
    if next_observations is not None:  # a row that does not start where the previous one ended
        gaps = (np.abs(next_observations[:-1] - observations[1:]) / scale).mean(1)
        noise = np.median(gaps)  # not zero if the two arrays are separate sensor readings
        return np.r_[gaps > (5 * noise + 1e-4 if noise < 0.25 else 0), True]
    jumps, index = np.r_[(steps / scale).mean(1), 0], np.arange(len(observations))
    age = index + 1 - np.maximum.accumulate(np.where(np.r_[True, terminals[:-1]], index, 0))
    # The time limit is the period at which the observation nearly always jumps, and jumps most.
    largest = np.sort(np.argsort(np.where(terminals, 0, jumps))[-50:])
    log_ratios, evidence = np.log((jumps + 1e-9) / (np.quantile(jumps, 0.9) + 1e-9)), {}
    for period in {*np.diff(largest), *age[largest]}:
        at_period = log_ratios[:-1][((age % period == 0) & ~terminals)[:-1]]
        if len(at_period) >= 4 and np.quantile(at_period, 0.2) > 0:
            evidence[period] = at_period.sum()
    if evidence:
        return age % max(evidence, key=evidence.__getitem__) == 0
    return (jumps > 25) | (age % (horizon or len(observations)) == 0)
