import gzip
import re

import h5py
import mujoco
import numpy as np
import pytest
from hardware_logs import ARM, format_csv, record_robot

from uarl.datasets.simulation.recordings import load_recordings
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.errors import InputError
from uarl.datasets.storage.readers import load_dataset
from uarl.scripts.servo_quadruped import MODEL as QUADRUPED

MODEL = mujoco.MjModel.from_xml_string(ARM)
LOG = record_robot(MODEL, 3, 2.5)
TEXT = format_csv(LOG)
COLUMNS = dict(time="t", qpos=["q1", "q2"], qvel=["v1", "v2"], ctrl=["u1", "u2"])


def load_text(tmp_path, text, columns=COLUMNS, name="log.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_recordings(str(tmp_path / name), columns, MODEL)


def assert_is_log(recordings):
    (recording,) = recordings
    for actual, key in zip((recording.times, recording.qpos, recording.qvel, recording.ctrl), LOG):
        np.testing.assert_allclose(actual, LOG[key], atol=1e-6)


VARIANTS = {
    "clean": TEXT,
    "semicolons and decimal commas": TEXT.replace(",", ";").replace(".", ","),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', TEXT),
    "typographic minus signs": TEXT.replace("-", "\u2212"),
    "repeated header": TEXT.replace("\n", "\nt,q1,q2,v1,v2,u1,u2\n", 2),
    "tabs": TEXT.replace(",", "\t"),
    "spaces and a comment sign": "# " + TEXT.replace(",", "  "),
    "padding": TEXT.replace(",", " , "),
    "title": 'Run 3, t = 0 at "release"\n\n' + TEXT,
    "BOM, CRLF and upper case": "\ufeff" + TEXT.upper().replace("\n", "\r\n"),
    "units row": TEXT.replace("\n", "\ns,rad,rad,rad/s,rad/s,rad,rad\n", 1),
    "trailing separators": TEXT.replace("\n", ",\n"),
    "text column": TEXT.replace("\n", ",mode\n"),
    "cut last row": TEXT + "3.1,0.2",
    "repeated row": TEXT + TEXT.splitlines()[-1],
    "wrapped angles": format_csv(LOG | {"qpos": (LOG["qpos"] + 0.9) % (2 * np.pi) - 0.9}),
    "epoch times": format_csv(LOG | {"time": LOG["time"] + 1.7e9}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_csv_as_users_save_it_gives_the_clean_result(name, tmp_path):
    assert_is_log(load_text(tmp_path, VARIANTS[name]))


def test_compressed_files_arrays_and_joint_names_give_the_same_result(tmp_path):
    assert_is_log(load_text(tmp_path, gzip.compress(TEXT.encode()), name="log.CSV.gz"))
    header = "Time,elbow_pos,shoulder_pos,shoulder_vel,elbow_vel,shoulder_cmd,elbow_cmd"
    named = format_csv(LOG | {"qpos": LOG["qpos"][:, ::-1]}, header)
    assert_is_log(load_text(tmp_path, named, {}))
    assert_is_log(load_text(tmp_path, named.replace("_pos", ".angle"), {"qpos": "*.angle"}))
    assert_is_log(load_text(tmp_path, TEXT, COLUMNS | {"qpos": {"elbow": "q2", "shoulder": "q1"}}))
    np.savez(tmp_path / "log.npz", **LOG)
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(LOG)
    for name in ("log.npz", "log.h5"):
        assert_is_log(load_recordings(str(tmp_path / name), {}, MODEL))
        with pytest.raises(InputError, match="can be a --target"):
            load_dataset(str(tmp_path / name))


def test_gap_splits_a_file_and_a_directory_is_read_whole(tmp_path):
    lines = TEXT.splitlines(keepends=True)
    (tmp_path / "a.csv").write_text("".join(lines[:101] + lines[150:]))
    (tmp_path / "b.csv").write_text(TEXT)
    (tmp_path / "notes.md").write_text("not a table")
    lengths = [len(each.times) for each in load_recordings(str(tmp_path), COLUMNS, MODEL)]
    assert lengths == [100, len(lines) - 150, len(lines) - 1]


FAULTS = {
    "milliseconds": format_csv(LOG | {"time": 1000 * LOG["time"]}),
    "'q1' appears to be in degrees": format_csv(
        LOG | {k: np.degrees(LOG[k]) for k in ("qpos", "qvel")}
    ),
    "as fast as its logged velocity": format_csv(LOG | {"qvel": np.degrees(LOG["qvel"])}),
    "not sorted: data row 2 ": format_csv({key: values[::-1] for key, values in LOG.items()}),
    "separate the values by semicolons": TEXT.replace(".", ","),
    "no column u2 for ctrl": TEXT.replace("u2", "torque"),
    "the column q1 twice": TEXT.replace("q2", "Q1"),
    "no header with the time column 't'": TEXT.partition("\n")[2],
    "not UTF-8": TEXT.encode("utf-16"),
    r"'q2' has '\(0.500000\)' in data row 1": TEXT.replace("-0.500000", "(0.500000)"),
    "the file is empty": "",
}


@pytest.mark.parametrize("message", FAULTS)
def test_ambiguous_file_is_refused_with_its_cause(message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_text(tmp_path, FAULTS[message])


def test_floating_base_needs_its_pose(tmp_path):
    model = mujoco.MjModel.from_xml_string(QUADRUPED)
    log = record_robot(model, 0.2, 0.1)
    np.savez(tmp_path / "log.npz", time=log["time"], qpos=log["qpos"][:, 7:], ctrl=log["ctrl"])
    with pytest.raises(InputError, match="floating base, and the log has no pose"):
        load_recordings(str(tmp_path / "log.npz"), {}, model)


def test_model_file_and_task_file_need_no_import_path(tmp_path):
    (tmp_path / "arm.xml").write_text(ARM)
    assert get_simulator(str(tmp_path / "arm.xml")).reset({}, 0).tolist() == [0.3, -0.5, 0, 0]
    (tmp_path / "task_length.py").write_text("STEPS = 17")
    (tmp_path / "task.py").write_text(
        "import gymnasium as gym\nfrom task_length import STEPS\n"
        "gym.register('FromFile-v0', gym.spec('Hopper-v4').entry_point, max_episode_steps=STEPS)"
    )
    assert get_simulator(f"{tmp_path}/task.py:FromFile-v0").horizon == 17
    with pytest.raises(InputError, match="no such file"):
        get_simulator(f"{tmp_path}/other.py:FromFile-v0")
