import numpy as np
import pytest
import torch
from helpers import import_algorithm
from hypothesis import given
from hypothesis import strategies as st

from uarl.datasets.storage.dataset import Dataset, concatenate_datasets

module = import_algorithm("uarl_awac")
SCALES = module.Normalizer(*np.float32([[100], [2], [-2], [6]]))


def rows(count, reward):
    observations, flags = np.full((count, 1), 104, "f"), np.ones(count, bool)
    return Dataset(
        observations,
        observations - 100,
        np.full(count, reward, "f"),
        observations + 2,
        ~flags,
        flags,
    )


@pytest.mark.parametrize("balanced", [False, True])
def test_batches_hold_new_data_in_proportion_to_its_size(balanced):
    torch.manual_seed(0)
    replay = module.Replay([rows(100, 0), rows(20, 1)], SCALES, module.ReturnSettings())
    weights = (
        module.compute_replay_weights(torch.rand(120) * 1e4, replay.sizes) if balanced else None
    )
    batch = SCALES.unpack(module.sample_rows(replay.rows, 20_000, weights))
    assert batch.reward.mean() == pytest.approx(1 / 6, abs=0.01)
    assert [column[0].item() for column in batch[:3]] == [2, 0.5, 3]


@given(st.data(), st.integers(1, 6), st.booleans())
def test_n_step_rows_match_a_loop_over_each_episode(data, n_step, is_last_next_unknown):
    endings = st.sampled_from(["failure", "success", "timeout"])
    episodes = data.draw(st.lists(st.tuples(st.integers(2, 8), endings), min_size=1, max_size=4))
    expected, parts = [], []
    for index, (length, ending) in enumerate(episodes):
        states = 10 * index + np.arange(length + 1, dtype="f")[:, None]
        rewards, is_last = np.sin(states[:-1, 0]), np.arange(length) == length - 1
        flags = is_last & (ending != "timeout"), is_last & (ending == "timeout")
        parts.append(Dataset(states[:-1], states[:-1], rewards, states[1:], *flags))
        usable_count = length - (is_last_next_unknown and ending == "timeout")
        for first in range(usable_count):
            end = min(first + n_step, usable_count)
            total = sum(0.9 ** (step - first) * rewards[step] for step in range(first, end))
            total -= 7 * 0.9 ** (end - first - 1) * (end == length and ending == "failure")
            bootstrap = 0.9 ** (end - first) * (end < length or ending == "timeout")
            expected.append([(states[end, 0] - 100) / 2, total, bootstrap])
    succeeded = [ending == "success" for _, ending in episodes]
    dataset = concatenate_datasets(
        parts, succeeded=succeeded, last_next_unknown=is_last_next_unknown
    )
    batch = SCALES.unpack(
        module.Replay([dataset], SCALES, module.ReturnSettings(n_step, 0.9, 7)).rows
    )
    actual = torch.column_stack([batch.next_state, batch.reward, 0.9 * batch.not_done])
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_online_replay_drops_its_oldest_rows_and_limits_its_weights():
    replay = module.OnlineReplay(torch.arange(4.0)[:, None], torch.tensor([9.0, 1, 1, 50]), 4)
    replay.append(torch.arange(4.0, 7)[:, None], torch.tensor([1.0, 1, 50]), capacity=6)
    assert replay.rows.flatten().tolist() == [1, 2, 3, 4, 5, 6]
    probabilities = np.diff(replay.compute_weights(), prepend=0)
    np.testing.assert_allclose(probabilities, [1 / 8, 1 / 8, 2 / 8, 0.2, 0.2, 0.1])


def test_old_rows_weigh_their_variance_and_new_rows_its_inverse():
    weights = module.compute_replay_weights(torch.tensor([1.0, 2, 2000, 0, 2, 4]), [3, 3])
    probabilities = np.diff(weights, prepend=0)
    np.testing.assert_allclose(probabilities[:3], np.array([0.5, 1, 10]) / 11.5 / 2)
    np.testing.assert_allclose(probabilities[3:], np.array([10, 1, 0.5]) / 11.5 / 2)
