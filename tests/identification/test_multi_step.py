import mujoco
import numpy as np
import pytest
from hardware_logs import ARM, format_csv, record_robot, weaken_servo

from uarl.datasets.identification.multi_step import identify_recordings
from uarl.datasets.simulation.recordings import Recording
from uarl.scripts import describe


@pytest.fixture(scope="module")
def log():
    model = mujoco.MjModel.from_xml_string(ARM)
    model.body_mass[2] += 0.3
    weaken_servo(model, 0, 0.7)
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return record_robot(model, 20, 1.5, delay=0.008)


def describe_log(tmp_path, log, header, **options):
    (tmp_path / "arm.xml").write_text(ARM)
    (tmp_path / "log.csv").write_text(format_csv(log, header))
    config = describe.Config(str(tmp_path / "log.csv"), str(tmp_path / "arm.xml"), **options)
    return describe.describe_dataset(config)["physics"]


@pytest.mark.parametrize("has_velocities", [True, False])
def test_payload_weak_servo_and_delay_are_found_within_3_percent(log, has_velocities, tmp_path):
    header = "time,qpos_0,qpos_1," + "qvel_0,qvel_1," * has_velocities + "ctrl_0,ctrl_1"
    logged = {key: values for key, values in log.items() if has_velocities or key != "qvel"}
    outputs = dict(save_model=str(tmp_path / "fit.xml"), report=str(tmp_path / "fit.html"))
    physics = describe_log(tmp_path, logged, header, **outputs)
    model, errors = mujoco.MjModel.from_xml_path(outputs["save_model"]), physics["held_out"]
    assert physics["explained"] and errors["identified_rmse"] < errors["nominal_rmse"] / 30
    assert model.body_mass[2] == pytest.approx(0.7, 0.03)
    assert model.actuator_gainprm[:, 0] == pytest.approx([4.2, 2], 0.03)
    assert physics["parameters"]["action_delay"]["value"] == pytest.approx(0.008, 0.03)
    assert "Held-out windows" in (tmp_path / "fit.html").read_text()


def test_swapped_controls_and_a_short_log_are_not_explained(log, tmp_path):
    short = {key: values[:1500] for key, values in log.items()}
    physics = describe_log(tmp_path, short, "time,qpos_0,qpos_1,qvel_0,qvel_1,ctrl_1,ctrl_0")
    assert not physics["explained"] and "order, signs and units" in physics["problem"]
    short = {key: np.array(values[:200]) for key, values in log.items()}
    physics = describe_log(tmp_path, short, "time,qpos_0,qpos_1,qvel_0,qvel_1,ctrl_0,ctrl_1")
    assert not physics["explained"] and "log at least 12" in physics["problem"]


@pytest.mark.parametrize("slow_delay, expected_at_100_hz", [(0.004, 0.004), (0.022, 0.012)])
def test_delay_that_grows_with_the_loop_period_is_given_for_the_task(
    slow_delay, expected_at_100_hz, tmp_path
):
    (tmp_path / "arm.xml").write_text(ARM)
    model, recordings = mujoco.MjModel.from_xml_string(ARM), []
    for seconds, stride, delay in [(6, 1, 0.004), (3, 10, slow_delay)]:
        log = record_robot(model, seconds, 1.5, delay, stride=stride)
        recordings.append(Recording("log", *log.values()))
    result = identify_recordings(str(tmp_path / "arm.xml"), recordings, with_scenarios=True)
    assert result.estimates["action_delay"].value == pytest.approx(expected_at_100_hz, abs=5e-4)
