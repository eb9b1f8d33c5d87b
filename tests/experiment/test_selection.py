import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from uarl.datasets.experiment.selection import Criteria, Selection


def select_policy(policies, max_steps=99, is_final=True):
    """Each policy is a return and the period of its falls, which is 0 if it never falls."""
    selection, criteria = Selection(), Criteria(20, 0.1, 1000, 2500, max_steps, is_final)

    def sample_outcomes(step, first, count):
        mean_return, period = policies[step]
        episodes = first + 1 + np.arange(count)
        return np.full(count, float(mean_return)), (episodes % (period or 999) == 0)

    for step in range(len(policies)):
        selection.add_candidate(step, sample_outcomes, criteria)
        if selection.stop_reason:
            break
    return selection


@given(st.lists(st.tuples(st.integers(-500, 5000), st.sampled_from([0, 1, 3])), min_size=1))
def test_selected_policy_is_never_worse_than_a_start_that_passes(policies):
    best = select_policy([(2000, 0), *policies]).best
    assert best.mean_return >= 2000 and best.failure_rate == 0 and best.episodes == 50


def test_stable_policy_outranks_a_faster_one_whose_falls_show_late():
    assert select_policy([(200, 1), (3000, 0), (5000, 15)]).best.step == 1


def test_among_policies_that_always_fall_the_highest_return_is_selected():
    assert select_policy([(200, 1), (1400, 1), (900, 1)]).best.step == 1


def test_stage_ends_once_a_passing_return_stops_rising():
    rising = [(200, 1), (1500, 0), (2000, 0), (3000, 0)]
    selection = select_policy(rising + [(3010, 0)] * 9)
    assert (selection.stop_reason, len(selection.history)) == ("plateau", 8)
    assert len(select_policy([(3000, 0)] * 9).history) == 3  # an easy target
    assert len(select_policy([(1500, 0)] * 9).history) == 5


def test_policy_that_never_passes_trains_to_the_budget():
    selection = select_policy([(3000, 2)] * 30, max_steps=12)
    assert (selection.stop_reason, len(selection.history)) == ("budget", 13)
    assert select_policy([(3000, 0)] * 9, 4, is_final=False).stop_reason == "widening"
