"""Read named numeric columns from CSV, .npz and HDF5 files."""

import contextlib
import csv
import re
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

import h5py
import numpy as np

from uarl.datasets.storage.errors import InputError, require

TABLE_PATTERN = r"(?i).+\.((csv|tsv)(\.(gz|bz2|xz|zip))?|npz|h5|hdf5)"
SEPARATORS = ("\t", ";", ",", " ")
MAX_TITLE_ROWS = 50
MAX_ROWS, MAX_CELLS = 20_000_000, 200_000_000


class Table(dict[str, np.ndarray]):
    """Columns by `normalize_header`. A cell with no number is NaN."""

    def __init__(self) -> None:
        self.problems: dict[str, str] = {}  # by column: a cell with digits that is not a number


def normalize_header(name: str) -> str:
    return name.strip().lstrip("#%").strip().casefold()


def is_csv(path: Path) -> bool:
    return bool(re.fullmatch(r"(?i).+\.(csv|tsv)(\.\w+)?", path.name))


def list_array_names(path: Path) -> set[str]:
    """Those of an .npz or HDF5 file. Any other path has none."""
    with contextlib.suppress(OSError, zipfile.BadZipFile):  # the reader then names the damage
        if h5py.is_hdf5(path):
            with h5py.File(path, "r") as file:
                return set(file)
        with zipfile.ZipFile(path) as archive:
            return {entry.removesuffix(".npy") for entry in archive.namelist()}
    return set()


def holds_recordings(name: str) -> bool:
    """Whether `name` has timestamped states, not transitions or a Minari set."""
    path = Path(name).expanduser()
    if path.is_dir():
        is_minari = any((each / "metadata.json").exists() for each in (path, path / "data"))
        return not is_minari and any(re.fullmatch(TABLE_PATTERN, x.name) for x in path.iterdir())
    keys = list_array_names(path)
    return (is_csv(path) and path.exists()) or (
        "qpos" in keys and not keys & {"observations", "obs"}
    )


def list_table_files(path: Path) -> list[Path]:
    """The file itself, or a directory's tables in name order."""
    require(path.exists(), f"{path}: no such file")
    if not path.is_dir():
        return [path]
    paths = [each for each in path.iterdir() if re.fullmatch(TABLE_PATTERN, each.name)]
    require(paths, f"{path}: holds no .csv, .npz or HDF5 file")
    return sorted(each for each in paths if not each.name.startswith("."))


def read_table(path: Path, time_names: Collection[str]) -> Table:
    """A CSV file's header is its first row with one of `time_names`.

    An array `qpos` of two dimensions gives the columns `qpos_0`, `qpos_1` and so on.
    """
    try:
        if is_csv(path):
            return _read_csv(path, time_names)
        if h5py.is_hdf5(path):
            with h5py.File(path, "r") as file:
                return _split_arrays({k: v for k, v in file.items() if isinstance(v, h5py.Dataset)})
        require(zipfile.is_zipfile(path), "neither a .csv, an .npz nor an HDF5 file")
        with np.load(path, allow_pickle=False) as file:
            size = sum(entry.file_size for entry in file.zip.infolist())
            require(size <= 8 * MAX_CELLS, f"too large: the limit is {MAX_CELLS:,} values")
            return _split_arrays(dict(file))
    except UnicodeDecodeError:
        raise InputError("is not UTF-8 text: save it as CSV UTF-8") from None
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot be read: {error}") from None


def _split_arrays(arrays: dict[str, np.ndarray]) -> Table:
    arrays = {k: v for k, v in arrays.items() if v.dtype.kind in "biuf" and v.ndim in (1, 2)}
    size = sum(array.size for array in arrays.values())
    require(size <= MAX_CELLS, f"too large: the limit is {MAX_CELLS:,} values")
    table = Table()
    for key, array in arrays.items():
        name, values = normalize_header(key), np.asarray(array, float).reshape(len(array), -1)
        table |= {f"{name}_{index}": column for index, column in enumerate(values.T)}
        table |= {name: values[:, 0]} if values.shape[1] == 1 else {}
    return table


def _read_csv(path: Path, time_names: Collection[str]) -> Table:
    import pandas as pd

    options = dict(header=None, encoding="utf-8-sig", index_col=False)
    raw_options = dict(sep="\x1f", dtype=str, quoting=csv.QUOTE_NONE, skip_blank_lines=False)
    preview = pd.read_csv(path, names=[0], nrows=10 * MAX_TITLE_ROWS, **options, **raw_options)
    lines = preview[0].fillna("").tolist()
    require(lines, "the file is empty")
    header_index, separator, names = _find_header(lines[:MAX_TITLE_ROWS], time_names)
    repeated = sorted({name for name in names if name and names.count(name) > 1})
    require(not repeated, f"has the column {', '.join(repeated)} twice")
    sample = "\n".join(lines[header_index + 1 :])
    has_decimal_commas = re.search(
        r'"-?\d+,\d+(?i:e[-+]?\d+)?"' if separator == "," else r"\d,\d", sample
    )
    first_rows = [_split_line(line, separator) for line in lines[header_index + 1 :][:20]]
    field_count = max((sum(map(bool, row)) for row in first_rows), default=0)
    require(
        field_count <= len(names),
        f"has {field_count} values in a row and {len(names)} in its header. With decimal commas, "
        "separate the values by semicolons",
    )
    max_rows = min(MAX_ROWS, MAX_CELLS // len(names))
    frame = pd.read_csv(
        path,
        sep=r"\s+" if separator == " " else separator,
        decimal="," if has_decimal_commas else ".",
        skiprows=header_index + 1,
        names=range(len(names)),
        nrows=max_rows + 1,
        skipinitialspace=True,
        low_memory=False,
        **options,
    )
    require(len(frame) <= max_rows, f"too large: the limit is {max_rows:,} rows of this width")
    table, malformed = Table(), {}
    for name, (_, column) in zip(names, frame.items()):
        values = column
        if column.dtype.kind not in "biuf":  # it has a row of units, or a repeated header
            text = column.astype(str).str.replace("\u2212", "-")
            text = text.str.replace(",", ".") if has_decimal_commas else text
            values = pd.to_numeric(text, errors="coerce")
            malformed[name] = text[
                values.isna() & text.str.contains("[0-9\uff10-\uff19]", na=False)
            ]
        table[name] = values.to_numpy(float)
    is_data_row = np.array(np.isfinite([*table.values()]).any(0))
    is_data_row[-1:] = False  # the last row may be cut off
    for name, cells in malformed.items():
        for row, cell in cells[is_data_row[cells.index]].head(1).items():
            table.problems[name] = (
                f"'{name}' has {cell[:40]!r} in data row {row + 1}, not a plain number"
            )
    return table


def _split_line(line: str, separator: str) -> list[str]:
    line = line.strip().lstrip("#%").strip() if separator == " " else line
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_header(lines: list[str], time_names: Collection[str]) -> tuple[int, str, list[str]]:
    """The header's row index, its separator and its names. A title may also mention the time, so
    the header is the last such row before the numbers."""
    header = None
    for index, line in enumerate(lines):
        if header and re.match(r'[\s"]*[-+.\d]', line):
            break
        for separator in SEPARATORS:
            names = [normalize_header(name) for name in _split_line(line, separator)]
            if len(names) > 2 and set(names) & set(time_names):
                header = index, separator, names
                break
    if not header:
        first_row = lines[0][:200]
        raise InputError(
            f"has no header with the time column '{next(iter(time_names))}': name it in --columns. "
            f"The first row is: {first_row}"
        )
    return header
