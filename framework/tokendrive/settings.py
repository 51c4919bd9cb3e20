"""Dataclass defaults, YAML files and key=value overrides, merged once into typed settings."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from tokendrive_data.errors import UserError

T = TypeVar("T")
Layer = tuple[str, Mapping[str, Any]]  # where the values came from, and the values, nested or under dotted keys


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the schema to convert, since YAML would guess wrong at 12:00:00, 007 and `no`."""

    def construct_scalar(self, node: Any) -> Any:
        return None if not node.style and node.value in ("null", "~", "") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse(text: bytes | str, where: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{where}: {str(error).splitlines()[0]}. Save it as UTF-8.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """A YAML file's keys, with every scalar still text."""
    try:
        values = _parse(path.read_bytes(), str(path)) or {}
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `key: value` lines")
    return values


def parse_overrides(overrides: Iterable[str]) -> Layer:
    values = {}
    for item in overrides:
        key, equals, text = item.partition("=")
        if not (key and equals):
            raise UserError(f"{item!r} is not a setting. Write it as key=value.")
        values[key] = text
    return "the command line", values


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@overload
def merge(schema: type[T], *layers: Layer) -> T: ...
@overload
def merge(schema: T, *layers: Layer) -> T: ...
def merge(schema: Any, *layers: Layer) -> Any:
    """Apply the layers in turn to a dataclass's defaults. Unknown keys and wrong types are refused by name."""
    config = OmegaConf.structured(schema)
    for where, values in layers:
        for key, value in flatten(values):
            try:
                _assign(config, key, value)
            except ConfigKeyError as error:
                hint = re.search(r"Did you mean.*", str(error))
                raise UserError(f"{where}: there is no setting {key}. {hint[0] if hint else ''}".rstrip()) from None
            except (OmegaConfBaseException, ValueError, TypeError) as error:
                raise UserError(f"{where}: {key}={value}: {str(error).splitlines()[0]}") from None
    return OmegaConf.to_object(config)


def _assign(config: DictConfig, key: str, value: Any) -> None:
    *parents, leaf = key.split(".")
    node = config
    for name in parents:
        node = node[name]
        if not isinstance(node, DictConfig):
            raise ValueError(f"{name} takes a value, not settings below it")
    if isinstance(node[leaf], DictConfig) and OmegaConf.get_type(node[leaf]) is not dict:
        if value not in (None, {}):
            raise ValueError(
                f"{leaf} is a group of settings. Set one of them, as in {key}.{next(iter(node[leaf]))}=..."
            )
        return
    hint = str(OmegaConf.get_type(node).__dataclass_fields__[leaf].type)  # type: ignore[union-attr]
    if isinstance(value, str) and hint != str(str):
        if value.startswith(("[", "{")) and re.search("list|tuple|dict", hint, re.IGNORECASE):
            value = _parse(value, key)
        elif "list[str]" in hint and not ("int" in hint and value.isdecimal()):
            value = value.split(",")
        elif value == "null":
            value = None
    OmegaConf.update(node, leaf, _convert(value, hint), merge=False)


def _convert(value: Any, hint: str) -> Any:
    """Close the gaps in OmegaConf's own conversion from text."""
    if isinstance(value, list | tuple):
        return [_convert(item, hint.partition("[")[2]) for item in value]
    if isinstance(value, Mapping):
        return {key: _convert(item, "") for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if value == "???":
        raise ValueError("give it a value")
    if "bool" in hint and value.lower() not in ("true", "false", "yes", "no", "on", "off", "0", "1"):
        raise ValueError("write true or false")
    if re.search(r"\b(int|float)\b", hint):
        try:
            number = int(value) if value.isdecimal() else float(value)
        except ValueError:
            return value
        if not math.isfinite(number):
            raise ValueError("write a finite number")
        return int(number) if "float" not in hint and number == int(number) else number
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # text stays text: nothing is interpolated
