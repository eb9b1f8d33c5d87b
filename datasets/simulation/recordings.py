"""Hardware logs: timestamped positions and controls, mapped to a model's joints and actuators."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from uarl.datasets.simulation.parameters import get_actuator_name, get_joint_name
from uarl.datasets.storage.errors import InputError, require
from uarl.datasets.storage.tables import Table, list_table_files, normalize_header, read_table

TIME_NAMES = ("time", "t", "timestamp", "times")
DEFAULT_PATTERNS = {  # `*` is a joint's or an actuator's name, or its index
    "qpos": ("qpos_*", "*_qpos", "*_pos", "*_position"),
    "qvel": ("qvel_*", "*_qvel", "*_vel", "*_velocity"),
    "ctrl": ("ctrl_*", "*_ctrl", "*_cmd", "*_command"),
}
FREE, BALL, _, HINGE = range(4)  # the values of mjtJoint
SUFFIXES = {  # of the coordinates of free and ball joints
    "qpos": (("x", "y", "z", "qw", "qx", "qy", "qz"), ("qw", "qx", "qy", "qz")),
    "qvel": (("x", "y", "z", "rx", "ry", "rz"), ("rx", "ry", "rz")),
}
GAP_FACTOR = 5  # an interval this many times the usual one ends a recording
MAX_INTERVAL_SECONDS = 0.25
MAX_JOINT_SPEED = 150.0  # rad/s, sustained; a faster joint is taken to be logged in degrees
MIN_SAMPLES = 5


@dataclass(frozen=True)
class Recording:
    """Samples with no gap. Each control holds until the next sample."""

    name: str
    times: np.ndarray  # seconds, increasing
    qpos: np.ndarray
    qvel: np.ndarray | None
    ctrl: np.ndarray
    control_lag: float = 0.0  # seconds added to the model's delay, for this recording alone

    @property
    def sample_interval(self) -> float:
        return float(np.median(np.diff(self.times)))


def get_coordinate_names(model: mujoco.MjModel, kind: str) -> list[str]:
    if kind == "ctrl":
        return [get_actuator_name(model, actuator) for actuator in range(model.nu)]
    names = []
    for joint, joint_type in enumerate(model.jnt_type):
        name = get_joint_name(model, joint)
        has_one_coordinate = joint_type > BALL
        names += (
            [name] if has_one_coordinate else [f"{name}_{x}" for x in SUFFIXES[kind][joint_type]]
        )
    return names


def load_recordings(name: str, columns: dict[str, Any], model: mujoco.MjModel) -> list[Recording]:
    """`name` is a file or a directory. `columns` maps time, qpos, qvel and ctrl to headers."""
    unknown = ", ".join(columns.keys() - {"time", *DEFAULT_PATTERNS})
    require(not unknown, f"columns has the unknown key {unknown}: use time, qpos, qvel and ctrl")
    require(isinstance(columns.get("time", ""), str), "columns.time must be one header")
    time_names = [normalize_header(columns["time"])] if "time" in columns else TIME_NAMES
    recordings = []
    for path in list_table_files(Path(name).expanduser()):
        try:
            table = read_table(path, time_names)
            recordings += _split_table(path.name, table, time_names, columns, model)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    return recordings


def load_state_arrays(
    path: Path, model: mujoco.MjModel, row_count: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """The arrays `qpos` and, if the file has it, `qvel`, which lie beside its transitions."""
    try:
        table = read_table(path, ())
        qpos, qvel = (
            np.array([table[header] for header in _find_headers(table, kind, None, model)]).T.copy()
            for kind in ("qpos", "qvel")
        )
        is_valid = all(len(x) == row_count and np.isfinite(x).all() for x in (qpos, qvel) if x.size)
        require(is_valid, f"qpos and qvel need a finite row for each of the {row_count} actions")
        _remove_discontinuities(qpos, model)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return qpos, qvel if qvel.size else None


def _split_table(
    name: str, table: Table, time_names: Any, columns: dict[str, Any], model: mujoco.MjModel
) -> list[Recording]:
    time_name = next((each for each in time_names if each in table), None)
    require(time_name, f"has no time column '{time_names[0]}': name it in --columns")
    headers = {
        kind: _find_headers(table, kind, columns.get(kind), model) for kind in DEFAULT_PATTERNS
    }
    used = [str(time_name), *(header for each in headers.values() for header in each)]
    require(len(set(used)) == len(used), "columns names one header twice")
    for header in used:
        require(header not in table.problems, table.problems.get(header, ""))
        require(
            len(table[header]) == len(table[used[0]]),
            f"'{header}' has another length than the times",
        )
        require(np.isfinite(table[header]).any(), f"the column '{header}' holds no numbers")
    values = np.column_stack([table[header] for header in used])
    rows = np.flatnonzero(np.isfinite(values).all(1))
    require(len(rows) >= MIN_SAMPLES, f"has only {len(rows)} rows with a number in every column")
    if (skipped_count := len(values) - len(rows)) > 1:
        print(
            f"warning: {name}: {skipped_count} rows lack a number and are left out", file=sys.stderr
        )
    intervals = np.diff(values[rows, 0])
    if (intervals < 0).any():
        row = rows[np.argmax(intervals < 0) + 1] + 1
        raise InputError(f"its times are not sorted: data row {row} is earlier than the one before")
    values = values[rows[np.r_[intervals > 0, True]]]  # of equal times, the last is kept
    require(len(values) >= MIN_SAMPLES, f"'{time_name}' has only {len(values)} distinct times")
    times, qpos, qvel, ctrl = np.split(
        values, np.cumsum([1, model.nq, len(headers["qvel"])]), axis=1
    )
    times = times[:, 0] - times[0, 0]
    _check_units(times, qpos, qvel, model, headers["qpos"])
    _remove_discontinuities(qpos, model)
    intervals = np.diff(times)
    max_interval = min(GAP_FACTOR * np.quantile(intervals, 0.75), MAX_INTERVAL_SECONDS)
    segments = np.split(np.arange(len(times)), 1 + np.flatnonzero(intervals > max_interval))
    require(max(map(len, segments)) >= MIN_SAMPLES, f"has no {MIN_SAMPLES} samples without a gap")
    return [
        Recording(name, times[each], qpos[each], qvel[each] if qvel.size else None, ctrl[each])
        for each in segments
        if len(each) >= MIN_SAMPLES
    ]


def _find_headers(table: Table, kind: str, given: Any, model: mujoco.MjModel) -> list[str]:
    """One header for each coordinate of `kind`, or none for velocities that were not logged."""
    names = [normalize_header(name) for name in get_coordinate_names(model, kind)]
    if isinstance(given, dict):
        given = {normalize_header(key): value for key, value in given.items()}
        require(given.keys() == set(names), f"columns.{kind} must name exactly {', '.join(names)}")
        given = [given[name] for name in names]
    if isinstance(given, list):
        candidates = [[normalize_header(str(header)) for header in given]]
    else:
        pattern = normalize_header(given or "")
        patterns = (
            [pattern] if "*" in pattern else [f"{pattern}_*"] if given else DEFAULT_PATTERNS[kind]
        )
        labels = names, range(len(names))
        candidates = [[p.replace("*", str(x)) for x in each] for p in patterns for each in labels]
        candidates += [[pattern]] * (bool(given) and len(names) == 1)
    headers = max(
        candidates, key=lambda each: np.mean([header in table for header in each or [""]])
    )
    found_count = sum(header in table for header in headers)
    if kind == "qvel" and not (given or found_count):
        return []
    has_free_joint = (model.jnt_type == FREE).any()
    require(
        not (kind == "qpos" and has_free_joint and found_count == model.nq - 7),
        "the model has a floating base, and the log has no pose for it. Log its position and "
        f"quaternion ({', '.join(names[:7])}), or remove the free joint for a robot on a stand",
    )
    missing = ", ".join(header for header in headers if header not in table)
    available = ", ".join([*table][:40])
    require(not missing, f"has no column {missing} for {kind}: set --columns. It has {available}")
    has_surplus = (
        headers and headers[0].endswith("_0") and f"{headers[0][:-1]}{len(names)}" in table
    )
    is_complete = len(headers) == len(names) and (isinstance(given, list) or not has_surplus)
    require(is_complete, f"{kind} needs {len(names)} columns, for {', '.join(names)}")
    return headers


def _check_units(
    times: np.ndarray, qpos: np.ndarray, qvel: np.ndarray, model: mujoco.MjModel, headers: list[str]
) -> None:
    interval = float(np.median(np.diff(times)))
    require(
        interval <= MAX_INTERVAL_SECONDS,
        f"its samples are {interval:.3g} apart, and the limit is {MAX_INTERVAL_SECONDS} s. If the "
        "times are in milliseconds or a smaller unit, convert them to seconds",
    )
    stride = max(round(0.02 / interval), 1)  # over shorter intervals, jitter dominates a speed
    for joint in np.flatnonzero(model.jnt_type == HINGE):
        column = model.jnt_qposadr[joint]
        changes = np.diff(qpos[::stride, column])
        speeds = np.abs(changes) / np.diff(times[::stride])
        limit = np.abs(model.jnt_range[joint]).max() if model.jnt_limited[joint] else np.inf
        is_too_fast = np.mean(speeds > MAX_JOINT_SPEED) > 0.1 * max(float(np.mean(speeds > 1)), 0.1)
        message = f"'{headers[column]}' appears to be in degrees: convert it to radians"
        require(not is_too_fast and np.abs(qpos[:, column]).max() < 2 * limit + 1, message)
        if qvel.size and len(speeds) and np.ptp(qpos[:, column]) > 0.05:
            logged = np.abs(qvel[::stride, model.jnt_dofadr[joint]])
            ratio = np.quantile(speeds, 0.9) / (np.quantile(logged, 0.9) + 1e-12)
            is_moving = max(np.quantile(speeds, 0.9), np.quantile(logged, 0.9)) > 2
            require(
                not is_moving or 1 / 5 < ratio < 5,
                f"'{headers[column]}' changes {ratio:.3g} times as fast as its logged velocity: "
                "one is in degrees or rpm, or the times are not in seconds. Use rad and rad/s",
            )


def _remove_discontinuities(qpos: np.ndarray, model: mujoco.MjModel) -> None:
    """Unwrap the angles of unlimited hinges, and keep each quaternion's sign, in place."""
    for joint, (joint_type, column) in enumerate(zip(model.jnt_type, model.jnt_qposadr)):
        if joint_type == HINGE and not model.jnt_limited[joint]:
            qpos[:, column] = np.unwrap(qpos[:, column])
        elif joint_type <= BALL:
            first = column + 3 * (joint_type == FREE)
            quaternions = qpos[:, first : first + 4]
            is_unit = np.allclose(np.linalg.norm(quaternions, axis=1), 1, atol=0.02)
            require(
                is_unit,
                f"the orientation of joint {get_joint_name(model, joint)} is not a unit quaternion",
            )
            flips = np.where((quaternions[1:] * quaternions[:-1]).sum(1) < 0, -1, 1)
            quaternions[1:] *= np.cumprod(flips)[:, None]
