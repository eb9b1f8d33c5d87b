"""Fill a config dataclass from a YAML file and the command line, refusing ambiguous values."""

import argparse
import dataclasses
import difflib
import gc
import math
import re
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

import pyrallis
import yaml
from pyrallis.wrappers.docstring import get_attribute_docstring

from uarl.datasets.experiment.config import ModeDefault
from uarl.datasets.storage.errors import InputError, report_errors, require

C = TypeVar("C")
MAX_CONFIG_BYTES, MAX_CONFIG_VALUES = 256_000, 100_000
NULLS = ("null", "none", "~", "")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _TextLoader(yaml.BaseLoader):
    """Keeps scalars as text, so a field's type decides what `1e6`, `off` or `none` means."""

    def __init__(self, content: str | bytes) -> None:
        super().__init__(content)
        # Text pasted from a web page has no-break spaces where YAML needs plain ones.
        spacing = r"(?m)(?:^|(?<=[:,]))[ \xa0]+"
        self.buffer = re.sub(spacing, lambda match: " " * len(match[0]), str(self.buffer))

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for (key, _), name in zip(node.value, keys):
            require(keys.count(name) == 1, f"line {key.start_mark.line + 1}: '{name}' is set twice")
        return super().construct_mapping(node, deep)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def _check_expanded_size(value: Any) -> None:
    """Aliases let a short text stand for an arbitrarily large or cyclic value."""
    pending = [value]
    for _ in range(MAX_CONFIG_VALUES):
        if not pending:
            return
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        require(len(pending) <= MAX_CONFIG_VALUES, f"has over {MAX_CONFIG_VALUES:,} values")
    raise InputError(f"has over {MAX_CONFIG_VALUES:,} values")


def _load_yaml(content: str | bytes, source: str) -> Any:
    try:
        require(len(content) <= MAX_CONFIG_BYTES, f"is over {MAX_CONFIG_BYTES:,} bytes")
        _check_expanded_size(value := yaml.load(content, _TextLoader))
        return value
    except RecursionError:
        raise InputError(f"{source}: its values are nested too deeply") from None
    except (yaml.YAMLError, InputError) as error:
        raise InputError(f"{source}: {error}") from None


def _convert_value(annotation: Any, value: Any, name: str) -> Any:
    """Turn text, or nested lists and dicts of text, into the type `kind`."""
    origin, choices = typing.get_origin(annotation), typing.get_args(annotation)
    text = value.strip().lower() if isinstance(value, str) else None
    if type(None) in choices:
        return None if text in NULLS else _convert_value(choices[0], value, name)
    if annotation is Any:
        return value
    if origin is dict:
        value = {} if text in NULLS else value
        require(isinstance(value, dict), f"{name}: expected {{name: value}}, not {value!r}")
        return {
            key: _convert_value(choices[1], each, f"{name}.{key}") for key, each in value.items()
        }
    if origin is list:
        require(isinstance(value, list), f"{name}: expected a [list], not {value!r}")
        return [_convert_value(choices[0], each, name) for each in value]
    require(text is not None, f"{name}: expected one value, not {value!r}")
    if origin is Literal:
        require(text in choices, f"{name}: {value!r} is not one of {', '.join(choices)}")
        return text
    if annotation is bool:
        require(text in BOOLEANS, f"{name}: {value!r} is not true or false")
        return BOOLEANS[str(text)]
    if annotation not in (int, float):
        return pyrallis.decode(annotation, value)
    try:
        number = float(value)
    except ValueError:
        raise InputError(f"{name}: {value!r} is not a number") from None
    require(math.isfinite(number), f"{name}: {value!r} is not a finite number")
    require(annotation is float or number.is_integer(), f"{name}: {value!r} is not a whole number")
    return annotation(number)


def _make_unknown_field_error(key: str, known: list[str], source: str) -> InputError:
    matches = difflib.get_close_matches(key, known, n=1)
    hint = f"did you mean '{matches[0]}'?" if matches else "--help lists the fields"
    return InputError(f"{source}: unknown field '{key}'; {hint}")


def find_config(name: str) -> Path:
    """A path or a shipped config's name, so that `configs/x.yaml` works from any directory."""
    path = Path(name).expanduser()
    shipped_path = Path(__file__).parents[2] / "configs" / path.name
    if not path.exists() and str(path.parent) in (".", "configs") and shipped_path.is_file():
        return shipped_path
    require(path.is_file(), f"config {name}: no such file")
    return path


def list_algorithms() -> dict[str, Path]:
    """The shipped scripts by name, baselines included."""
    paths = sorted((Path(__file__).parents[2] / "algorithms").rglob("*.py"))
    return {path.stem: path for path in paths}


def _format_help(config_class: type, description: str | None) -> str:
    lines = [description or "", "--config FILE\n    a YAML file of these fields; flags override it"]
    for field in dataclasses.fields(config_class):
        owner = next(c for c in config_class.__mro__ if field.name in c.__annotations__)
        docstring = get_attribute_docstring(owner, field.name)
        default = "" if field.default is dataclasses.MISSING else f"(default: {field.default})"
        lines.append(
            f"--{field.name} {default}\n    {docstring.comment_inline or docstring.comment_above}"
        )
    return "\n".join(line.rstrip() for line in lines)


def parse_config(config_class: type[C], arguments: list[str], description: str | None = None) -> C:
    """`--name value`, `--name=value` and `--name.key=value`, over the file given as `--config`."""
    if {"-h", "--help"} & set(arguments):
        print(_format_help(config_class, description))
        sys.exit(0)
    annotations = typing.get_type_hints(config_class)
    fields = dataclasses.fields(config_class)  # type: ignore[arg-type]
    names = [field.name for field in fields]
    parser = _Parser(allow_abbrev=False, add_help=False, argument_default=argparse.SUPPRESS)
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # else -1e-3 reads as a flag
    if "parameters" in names:  # --body_mass/torso is short for --parameters.body_mass/torso
        arguments = [re.sub(r"^--(?=\w+/)", "--parameters.", each) for each in arguments]
    for flag in {each.split("=")[0] for each in arguments if each.startswith("--")}:
        name = flag[2:].split(".")[0].replace("-", "_")
        if name not in (*names, "config"):
            raise _make_unknown_field_error(name, names, "command line")
        is_boolean = annotations.get(name) in (bool, bool | None)
        parser.add_argument(
            flag,
            dest=flag[2:].replace("-", "_", flag.split(".")[0][2:].count("-")),
            nargs="?" if is_boolean else None,
            const="true" if is_boolean else None,
        )
    flags = vars(parser.parse_args(arguments))

    values: dict[str, Any] = {}
    algorithm = getattr(sys.modules.get(config_class.__module__), "ALGORITHM", "")
    if "config" in flags:
        path = find_config(flags.pop("config"))
        with path.open("rb") as file:
            values = _load_yaml(file.read(MAX_CONFIG_BYTES + 1), str(path))
        require(isinstance(values, dict), f"{path}: expected lines of 'field: value'")
        sections = values.pop("by_script", {})
        is_valid = isinstance(sections, dict) and all(type(x) is dict for x in sections.values())
        require(is_valid, f"{path}: by_script must be {{script: {{field: value}}}}")
        for script in sections.keys() - {*list_algorithms(), algorithm}:  # it may be a fork's
            if matches := difflib.get_close_matches(script.lower(), list_algorithms(), 1, 0.7):
                print(f"warning: {path}: by_script has '{script}', not {matches}", file=sys.stderr)
        values |= sections.get(algorithm, {})
        if named := {key: values.pop(key) for key in list(values) if "/" in key}:
            values["parameters"] = dict(values.get("parameters") or {}) | named
        for key in values:
            if key not in names:
                raise _make_unknown_field_error(key, names, str(path))
    for flag, text in sorted(flags.items()):
        name, _, key = flag.partition(".")
        is_nested = annotations[name] not in (str, str | None) and text.lstrip().startswith(
            ("[", "{")
        )
        value = _load_yaml(text, f"--{flag}") if is_nested else text
        previous = values.get(name)
        values[name] = (
            {**(previous if isinstance(previous, dict) else {}), key: value} if key else value
        )
    for field in fields:
        is_optional = {field.default, field.default_factory} != {dataclasses.MISSING}
        is_given = values.get(field.name, "") != ""
        require(is_optional or is_given, f"--{field.name} is required; see --help")
        if isinstance(field.default, ModeDefault) and str(values.get(field.name)).lower() in NULLS:
            values.pop(field.name, None)
    return config_class(
        **{name: _convert_value(annotations[name], each, name) for name, each in values.items()}
    )


def run_script(main: Callable[[C], Any], config_class: type[C], description: str | None) -> None:
    """The entry point of every script."""
    gc.freeze()  # else the collector walks all of torch's objects, for half a second at exit
    with report_errors():
        main(parse_config(config_class, sys.argv[1:], description))
