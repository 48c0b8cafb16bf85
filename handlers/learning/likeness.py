"""A digest of what a module holds when its import ends, which is the same in two processes if it came out alike.

It shows whatever the import took in and kept, by any way: a rank, a setting of the script's, the time, a random number.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import logging
import marshal
import os
import pathlib
import sys
from importlib.machinery import ModuleSpec
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

from ..gc_pause import without_gc
from .installed import place_of

PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_DEPTH = 6
_NATIVE_MEMBERS = frozenset({GetSetDescriptorType, MemberDescriptorType, MethodDescriptorType, WrapperDescriptorType})
# Python's own bookkeeping, and what only repeats the rest at length.
_NOT_ITS_OWN = frozenset(
    {"__builtins__", "__spec__", "__loader__", "__warningregistry__", "__doc__", "__slotnames__", "__annotations__"}
    | {"__dataclass_fields__", "__dataclass_params__", "__match_args__", "__dict__", "__weakref__", "_abc_impl"}
)
# The processor times against which psutil's first percentage is taken. Its manual says to ignore that figure.
_MEANINGLESS = frozenset(f"_last_{each}cpu_times{second}" for each in ("", "per_") for second in ("", "_2"))
_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")


def likeness(spec: ModuleSpec, module: object) -> str:
    """It is empty if the module cannot be described."""
    try:
        found = without_gc(lambda: marshal.dumps((place_of(spec), describe(spec.name, module)), 2))
    except Exception:
        return ""
    return hashlib.blake2b(found, digest_size=8).hexdigest()


def describe(name: str, module: object) -> dict[str, object]:
    describer = _Describer(name)
    return {
        key: describer.of(value, _DEPTH)
        for key, value in sorted(namespace_of(module).items())
        if key not in _NOT_ITS_OWN
        and not (name == "psutil" and key in _MEANINGLESS)
        and not (issubclass(type(value), ModuleType) and value is sys.modules.get(f"{name}.{key}"))
    }


def namespace_of(value: object) -> dict[str, Any]:
    """Like `vars`, but it wakes no lazy object."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if isinstance(found, dict) else {}


class _Describer:
    def __init__(self, module: str) -> None:
        self._module = module
        self._seen: dict[int, object] = {}

    def of(self, value: Any, depth: int) -> object:
        kind = type(value)
        if kind in PLAIN:
            return value
        if kind is FunctionType:
            return self._function(value, depth - 1)
        if issubclass(kind, type):
            return self._class(value, depth - 1)
        if issubclass(kind, ModuleType):
            return str(namespace_of(value).get("__name__"))
        if depth <= 0 or id(value) in self._seen or kind in _NATIVE_MEMBERS:
            return kind.__qualname__
        if kind is not tuple:  # whether two equal ones are one object depends on the compiler
            self._seen[id(value)] = value
        return kind.__qualname__, self._content(value, depth - 1)

    def _function(self, function: FunctionType, depth: int) -> object:
        while function.__code__.co_filename.startswith(_OURS) and hasattr(function, "__wrapped__"):
            if type(function := function.__wrapped__) is not FunctionType:  # our patch of a worker
                return self.of(function, depth + 1)
        code = function.__code__
        keeps = function.__defaults__ or function.__kwdefaults__ or function.__closure__
        if not keeps or function.__module__ != self._module or depth <= 0:
            return code.co_filename, code.co_firstlineno
        kept = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                kept.append(cell.cell_contents)
        return code.co_filename, code.co_firstlineno, [self.of(item, depth) for item in kept if item is not None]

    def _class(self, kind: type, depth: int) -> object:
        namespace = vars(kind)
        module = namespace.get("__module__")
        if module != self._module or depth <= 0 or id(kind) in self._seen:
            return module if type(module) is str else None, kind.__qualname__
        self._seen[id(kind)] = kind
        members = [(key, self.of(namespace[key], depth)) for key in sorted(namespace.keys() - _NOT_ITS_OWN)]
        return kind.__qualname__, [self.of(base, depth) for base in kind.__bases__], members

    def _content(self, value: Any, depth: int) -> object:
        kind = type(value)
        if issubclass(kind, dict):
            pairs = list(dict.items(value)) if value is not sys.modules else []
            return [(self.of(key, depth), self.of(item, depth)) for key, item in pairs]
        for container in (tuple, list, collections.deque):
            if issubclass(kind, container):
                return [self.of(item, depth) for item in list(container.__iter__(value))]
        if kind in (set, frozenset):  # their order follows addresses
            return sorted(repr(self.of(item, 0)) for item in list(value))
        if kind in (classmethod, staticmethod, MethodType):
            return self.of(value.__func__, depth + 1)
        if kind is property:
            return self.of(value.fget, depth + 1)
        if kind is functools.partial:
            return self.of((value.func, value.args, value.keywords), depth + 1)
        if kind is BuiltinFunctionType:
            return value.__qualname__
        if issubclass(kind, logging.Logger):
            return self.of((value.name, value.level, value.propagate, value.handlers), depth + 1)
        if issubclass(kind, pathlib.PurePath):
            return str(value)
        if kind.__name__ == "_NamespacePath":  # it also keeps all of `sys.path`, to notice a change
            return list(value)
        if value is sys.__stdout__ or value is sys.__stderr__:  # a worker has the same objects, with a patch of ours
            return value is sys.__stdout__
        if (state := _own_generator(value)) is not None:
            return self.of(state, _DEPTH)
        if (numbers := _numbers(value)) is not None:
            return numbers
        if kind.__module__ in ("typing", "typing_extensions", "weakref", "_weakrefset") or value is os.environ:
            return None
        return _native_text(value), self.of(_fields(value), depth + 1)


def _fields(value: object) -> dict[str, object]:
    fields = dict(namespace_of(value))
    for base in type(value).__mro__:
        for key, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    fields[key] = member.__get__(value)
    return fields


def _native_text(value: object) -> str | None:
    """What a native object says of itself, such as a device, a date or a pattern."""
    if type(type(value).__repr__) is FunctionType:
        return None
    return None if "0x" in (text := repr(value)) else text


def _own_generator(value: Any) -> object:
    """The state of a generator of torch's or NumPy's. None for the global ones, which each worker seeds."""
    torch, numpy = (namespace_of(sys.modules.get(name)) for name in ("torch", "numpy.random"))
    if issubclass(type(value), torch.get("Generator", ())) and value is not torch.get("default_generator"):
        return value.initial_seed()
    if issubclass(type(value), numpy.get("Generator", ())):
        return value.bit_generator.state
    if issubclass(type(value), numpy.get("RandomState", ())) and value is not numpy["rand"].__self__:
        return value.get_state(legacy=False)
    return None


def _numbers(value: Any) -> object:
    """The content of a tensor or an array, and None for anything else."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if issubclass(type(value), getattr(torch, "Tensor", ())):
        flat = value.detach().reshape(-1).contiguous().view(sys.modules["torch"].uint8) if value.is_cpu else None
        return str(value.dtype), str(value.device), tuple(value.shape), flat is None or _numbers(flat.numpy())
    if issubclass(type(value), getattr(numpy, "ndarray", ())):
        return str(value.dtype), value.shape, hashlib.blake2b(value.tobytes()).hexdigest()
    return None
