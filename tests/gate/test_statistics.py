import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import betabinom, binom

from uarl.datasets.gate.checks import TrainingRecord, check_in_distribution
from uarl.datasets.gate.statistics import (
    Limits,
    compute_rate_bound,
    compute_return_bound,
    get_error_rate,
    measure_performance,
)


def measure_trials(fall_rate, sample_returns, error_rate=0.05, trial_count=200):
    """The limits are 10% falls and a return of 85."""
    rng = np.random.default_rng(0)

    def sample_outcomes(look, count):
        return sample_returns(rng, count), rng.random(count) < fall_rate

    return [
        measure_performance(sample_outcomes, Limits(0.1, 85, -10), error_rate)
        for _ in range(trial_count)
    ]


def get_pass_rate(*arguments, **keywords):
    return np.mean([each.passed for each in measure_trials(*arguments, **keywords)])


def make_constant(value):
    return lambda rng, count: np.full(count, float(value))


@given(st.integers(1, 300), st.floats(0, 0.99), st.sampled_from([0.05, 0.001]))
def test_rate_bound_inverts_the_binomial_distribution(count, fraction, error_rate):
    failure_count = int(fraction * count)
    bound = compute_rate_bound(failure_count, count, error_rate)
    assert binom.cdf(failure_count, count, bound) == pytest.approx(error_rate)


def test_false_pass_rate_at_the_termination_limit():
    assert get_pass_rate(0.1, make_constant(120), trial_count=400) <= 0.05
    assert get_pass_rate(0.2, make_constant(120)) == 0


@pytest.mark.parametrize("collapse_rate", [0.02, 0.08, 0.3])
def test_false_pass_rate_at_the_return_limit_with_skewed_returns(collapse_rate):
    def sample_returns(rng, count):  # the mean is exactly 85
        return (rng.random(count) >= collapse_rate) * 85 / (1 - collapse_rate)

    assert get_pass_rate(0, sample_returns, trial_count=300) <= 0.05


def test_error_rates_of_a_run_sum_to_at_most_five_percent():
    assert sum(map(get_error_rate, range(50))) <= 0.05 == get_error_rate(None)


def test_clear_cases_are_quick_and_close_ones_get_more_episodes():
    assert {
        (each.episodes, each.passed)
        for each in measure_trials(0, make_constant(100), trial_count=1)
    } == {(39, True)}
    assert {each.episodes for each in measure_trials(0.9, make_constant(100), trial_count=20)} == {
        12
    }
    assert get_pass_rate(0.03, lambda rng, count: rng.normal(95, 20, count), trial_count=60) > 0.9


def test_only_a_close_call_on_return_gets_the_last_look():
    def sample_returns(rng, count):  # the mean is 90
        return 100.0 * (np.arange(count) % 10 > 0)

    assert {
        (each.episodes, each.passed) for each in measure_trials(0, sample_returns, trial_count=1)
    } == {(936, True)}
    assert (
        max(each.episodes for each in measure_trials(0.07, make_constant(100), trial_count=30))
        == 312
    )


@given(st.lists(st.floats(0, 1000), min_size=2, max_size=50))
def test_return_bound_lies_between_the_floor_and_the_mean(returns):
    assert -10 <= compute_return_bound(np.array(returns), -10, 0.05) <= np.mean(returns)


@pytest.mark.parametrize("count", [5, 10, 200])
def test_familiarity_follows_the_beta_binomial_tail(count):
    training = TrainingRecord(None, None, [*range(40)], threshold=38)
    for flagged in range(count + 1):
        scores = np.r_[np.full(flagged, 99), np.zeros(count - flagged)]
        expected = betabinom.sf(flagged - 1, count, 2, 39) > 0.02
        assert check_in_distribution(scores, training, "episodes").passed == expected
