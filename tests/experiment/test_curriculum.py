from hypothesis import given
from hypothesis import strategies as st

from uarl.datasets.experiment.curriculum import MAX_STEP_FACTOR, Curriculum, get_hull
from uarl.datasets.identification.result import Estimate, Identification
from uarl.datasets.simulation.simulator import get_simulator

PARAMETERS = get_simulator("HalfCheetah-v4").parameters
NOMINAL = {"mass": [1, 1], "friction": [1, 1], "noise": [0.1, 0.1]}
LADDER = [NOMINAL | {"mass": [1, upper]} for upper in (1, 5, 10, 15)]


def make_identification(values):
    estimates = {
        k: Estimate(PARAMETERS[k], x, 0, [x, x], [x, x], [x, x], True, True)
        for k, x in values.items()
    }
    return Identification(estimates=estimates)


def steer_ladder(**values):
    curriculum = Curriculum(LADDER, PARAMETERS)
    message = curriculum.steer(make_identification(values))
    return curriculum.levels, message


@given(
    st.fixed_dictionaries(
        {"mass": st.floats(0.05, 40), "friction": st.floats(0.05, 10), "noise": st.floats(0, 0.5)},
        optional={
            "action_delay": st.floats(0, 0.15),
            "dof_damping/bshin": st.floats(0.1, 50),
            "dof_frictionloss/bshin": st.floats(0, 9),
            "body_ipos/torso/x": st.floats(-0.3, 0.3),
        },
    ),
    st.booleans(),
)
def test_levels_grow_until_they_cover_the_target(values, has_ladder):
    curriculum, identification = (
        Curriculum(LADDER if has_ladder else [NOMINAL], PARAMETERS),
        make_identification(values),
    )
    curriculum.steer(identification)
    assert not identification.get_coverage_violations(curriculum.levels[-1])
    assert curriculum.get_changed_ranges(curriculum.levels[0]) == {}
    levels = [
        *curriculum.levels,
        curriculum.get_repulsive_distribution(len(curriculum.levels) - 1).outer,
    ]
    for inner, outer in zip(levels, levels[1:]):
        assert get_hull(outer, inner) == outer != inner
        assert outer["friction"][0] >= inner["friction"][0] / MAX_STEP_FACTOR / 1.001
    get_simulator("HalfCheetah-v4").check_ranges(levels[-1])


def test_ladder_that_reaches_the_target_is_kept():
    assert steer_ladder(mass=7.5) == (LADDER, None)


def test_ladder_that_leads_away_is_left_at_once():
    levels, message = steer_ladder(mass=0.8)
    assert len(levels) == 2 and levels[1]["mass"][1] == 1 and "leaves it" in message


def test_ladder_that_stops_short_is_continued():
    levels, _ = steer_ladder(mass=20)
    assert levels[:4] == LADDER and 20 < levels[4]["mass"][1] < 25
