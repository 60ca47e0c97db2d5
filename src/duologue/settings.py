"""Frozen dataclasses from the tables in recipes and checkpoints, rejecting what does not fit."""

import dataclasses
import difflib
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from duologue.errors import DuologueError


class SettingError(DuologueError):
    """A fault at one key, which is dotted inside tables."""

    _FORM = "{where}: {key} {problem}"

    def __init__(self, key: str, problem: str, where: str = "") -> None:
        super().__init__(self._FORM.format(where=where or "The recipe", key=key, problem=problem))
        self.key, self.problem, self.where = key, problem, where

    def at(self, where: str, table: str = "") -> SettingError:
        return type(self)(f"{table}.{self.key}" if table else self.key, self.problem, where)


class _UnknownKey(SettingError):
    _FORM = "{where} has the unknown key {key}. {problem}"


class _MissingKey(SettingError):
    _FORM = "{where} needs the key {key}."


def require(
    settings: object, names: Iterable[str], rule: str, holds: Callable[[Any], bool]
) -> None:
    """For `__post_init__`: `holds(value)` must be true of each named field."""
    for name in names:
        if not holds(value := getattr(settings, name)):
            raise SettingError(name, f"is {value!r}; it must be {rule}.")


def _value(kind: Any, value: Any, default: Any, key: str) -> Any:
    if kind is Any:
        return value
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _value(arguments[0], value, default, key)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        inherited = dataclasses.asdict(default) if isinstance(default, kind) else {}
        try:
            return _build(kind, {**inherited, **value})
        except SettingError as error:
            raise error.at("", key) from None
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_value(arguments[0], item, None, key) for item in value)
    if origin is dict and isinstance(value, Mapping):
        return {k: _value(arguments[1], item, None, f"{key}.{k}") for k, item in value.items()}
    if kind is float and type(value) is int:
        return float(value)
    if (value in arguments) if origin is Literal else (type(value) is (origin or kind)):
        return value
    wanted = f"one of {list(arguments)}" if origin is Literal else f"of type {kind.__name__}"
    raise SettingError(key, f"is {value!r}; it must be {wanted}.")


def _build[Settings](kind: type[Settings], table: Mapping[str, Any]) -> Settings:
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for key in table:
        if key not in fields:
            close = difflib.get_close_matches(key, fields, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(fields)}."
            raise _UnknownKey(key, hint)
    for name, field in fields.items():
        if name not in table and field.default is field.default_factory is dataclasses.MISSING:
            raise _MissingKey(name, "")
    hints = typing.get_type_hints(kind)
    return kind(**{k: _value(hints[k], v, fields[k].default, k) for k, v in table.items()})


def from_table[Settings](kind: type[Settings], table: Mapping[str, Any], where: str) -> Settings:
    """`where` names the file in errors. A nested table changes only the keys that it lists."""
    try:
        return _build(kind, table)
    except SettingError as error:
        raise error.at(where) from None
