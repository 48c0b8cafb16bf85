"""Frozen dataclasses to and from JSON. Unknown fields are ignored, so a format can gain some."""

from __future__ import annotations

import base64
import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from .messages import Message

T = TypeVar("T")


def dumps(value: object, indent: int | None = None) -> str:
    return json.dumps(value, default=_plain, indent=indent)


def _plain(value: object) -> object:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return {"type": type(value).__name__, **vars(value)} if isinstance(value, Message) else vars(value)


def decode(kind: type[T], data: object) -> T:
    """Build `kind` from parsed JSON, or raise ValueError."""
    try:
        value: T = _converter(typing.cast(Any, kind))(data)
    except (TypeError, AttributeError, KeyError) as error:
        raise ValueError(f"not a valid {kind.__name__}: {error}") from error
    return value


def prepare(*kinds: Any) -> None:
    """Make their decoders now, and not at their first use."""
    for kind in kinds:
        _converter(kind)


@functools.cache
def _converter(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Message:
        return lambda data: _converter(typing.cast(Any, Message.kinds[data["type"]]))(data)
    if kind is bytes:
        return base64.b64decode
    if dataclasses.is_dataclass(kind):
        return _dataclass_converter(kind)
    if origin is tuple:
        item = _converter(arguments[0])
        return tuple if item is _same else lambda data: tuple(map(item, data))
    if origin is dict:
        key, item = arguments[0], _converter(arguments[1])
        return lambda data: {key(name): item(value) for name, value in data.items()}
    if origin in (types.UnionType, typing.Union):
        item = _converter(arguments[0])  # only `X | None` is used
        return _same if item is _same else lambda data: None if data is None else item(data)
    return _same


def _same(data: Any) -> Any:
    return data


def _dataclass_converter(kind: Any) -> Callable[[Any], Any]:
    fields = {name: _converter(hint) for name, hint in typing.get_type_hints(kind).items()}
    nested = [(name, convert) for name, convert in fields.items() if convert is not _same]

    def build(data: dict[str, Any]) -> Any:
        values = data.copy()
        for name in values.keys() - fields.keys():
            del values[name]
        for name, convert in nested:
            if name in values:
                values[name] = convert(values[name])
        return kind(**values)

    return build
