"""Choose the part of a large log that is fitted."""

from dataclasses import replace

import numpy as np

from uarl.datasets.identification.estimator import Estimator
from uarl.datasets.identification.fitting import RESIDUAL_FLOOR
from uarl.datasets.identification.predictor import (
    OneStepPredictor,
    compute_step_spread,
)
from uarl.datasets.storage.dataset import Dataset

MAX_EPISODES, MAX_ROWS = 50, 50_000  # a larger log is screened, and part of it is fitted


def screen_episodes(predictor: OneStepPredictor, log: Dataset, replays_controls: bool) -> Dataset:
    """Of a large log, keep the least typical pieces and as many random ones."""
    max_length = MAX_ROWS // MAX_EPISODES
    if len(log) <= MAX_ROWS and (log.episode_count <= MAX_EPISODES or len(log) <= MAX_ROWS // 5):
        return log
    pieces = [
        piece
        for episode in log.get_episode_rows()
        for piece in np.array_split(episode, -(-len(episode) // max_length))
    ]
    rng = np.random.default_rng(0)
    # Each piece is represented by 8 rows, which the predictor treats as separate episodes.
    indices = np.array([rng.choice(piece[: max(len(piece) - 1, 1)], 8) for piece in pieces])
    rows = predictor.read_rows(log.select_episodes(indices.reshape(-1, 1)), replays_controls)
    rows = replace(rows, is_valid=np.ones(len(rows), bool))  # no sampled row ends an episode
    spread = compute_step_spread(rows)
    sample = rows[rng.permutation(len(rows))[:80]]
    offsets = Estimator(predictor, sample, RESIDUAL_FLOOR * spread).search_multipliers()
    errors = (
        np.abs((rows.next_states - predictor.predict(rows, offsets)) / spread).mean(1)
        * rows.is_usable
    )
    worst = np.argsort(-np.quantile(errors.reshape(-1, 8), 0.75, axis=1))
    half = MAX_EPISODES // 2
    return log.select_episodes(
        pieces[i] for i in sorted([*worst[:half], *rng.permutation(worst[half:])[:half]])
    )
