"""Frozen dataclasses from the tables in recipes and checkpoints, rejecting what does not fit."""

import dataclasses
import difflib
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from duologue.errors import DuologueError

Settings = TypeVar("Settings")


def _value(kind: Any, value: Any, default: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _value(arguments[0], value, default, where)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        inherited = dataclasses.asdict(default) if isinstance(default, kind) else {}
        return from_table(kind, {**inherited, **value}, where)
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_value(arguments[0], item, None, where) for item in value)
    if kind is float and type(value) is int:
        return float(value)
    if (value in arguments) if origin is Literal else (type(value) is (origin or kind)):
        return value
    wanted = f"one of {list(arguments)}" if origin is Literal else f"of type {kind.__name__}"
    raise DuologueError(f"{where} is {value!r}; it must be {wanted}.")


def from_table(kind: type[Settings], table: Mapping[str, Any], where: str) -> Settings:
    """`where` names the file in errors. A nested table changes only the keys that it lists."""
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for key in table.keys() - fields.keys():
        close = difflib.get_close_matches(key, fields, 1)
        hint = f"Did you mean {close[0]}?" if close else f"It takes {', '.join(fields)}."
        raise DuologueError(f"{where} has the unknown key {key}. {hint}")
    for name, field in fields.items():
        if name not in table and field.default is field.default_factory is dataclasses.MISSING:
            raise DuologueError(f"{where} needs the key {name}.")
    hints = typing.get_type_hints(kind)
    values = {k: _value(hints[k], v, fields[k].default, f"{where}: {k}") for k, v in table.items()}
    return kind(**values)
