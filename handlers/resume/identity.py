"""Describes a call of `protect`, or a fit, well enough to know it again in a later start of the script.

It only looks: no sample is loaded, and none of the script's code runs.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import xxhash
from torch.utils.data import DataLoader

from safelaunch import frameworks

from ..data.loader import ResumableLoader
from ..data.loader_state import parts_of
from ..state.large import is_raw
from ..torch_adapter import unwrap_module
from . import callers
from .calls import DATA, SEED, Identity

_SHOWN, _SAMPLED, _DEEPEST = 60, 64, 3
# Timestamps and ids differ at each start of one and the same call.
_STAMP = re.compile(r"\d{6}|\d[-_:.]\d\d[-_:.]\d\d|[0-9a-f]{8}|^/tmp/")
_STAMP_NAME = re.compile(r"(^|_)(pid|port|t0|time|timestamp|rank|world_size|attempt|num_workers)$")
_YEAR = 365 * 86400


def identify(name: str | None, objects: Mapping[str, object]) -> Identity:
    features: dict[str, str] = {}
    for keyword, value in objects.items():
        with contextlib.suppress(Exception):  # an odd object is known by less, and must not stop a healthy script
            features.update(_describe(keyword, value))
    frames = callers.script_frames(sys._getframe())
    rounds: dict[str, str] = {}
    ranges: dict[str, str] = {}
    hints = {SEED: str(torch.initial_seed())}
    for frame in frames:
        code = frame.f_code
        for loop in callers.loops_around(code.co_filename, frame.f_lineno):
            own, gone_through = callers.variables_of(loop)
            rounds |= _variables(frame, own)
            ranges |= _variables(frame, gone_through, with_lengths=True)
        hints |= _variables(frame, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    source = _digest([callers.source_of(file) for file in dict.fromkeys(f.f_code.co_filename for f in frames)])
    return Identity(name, features, rounds, ranges, hints, source, tuple(frame.f_lineno for frame in frames))


def _variables(frame: FrameType, names: Sequence[str], with_lengths: bool = False) -> dict[str, str]:
    where = "" if frame.f_code.co_name.startswith("<") else f" in {frame.f_code.co_name}()"
    found = {}
    for name, value in callers.values_in(frame, names).items():
        text = _plain(value, name) if value is not None else None
        if text is None and with_lengths and isinstance(value, list | tuple | dict | set):
            text = f"{len(value)} items"
        if text is not None:
            found[f"`{name}`{where}"] = text
    return found


def _describe(name: str, value: Any) -> Iterator[tuple[str, str]]:
    value = frameworks.unwrap(value)
    if isinstance(value, ResumableLoader):
        value = frameworks.unwrap_loader(value._loader).loader
    if isinstance(value, list | tuple):
        for number, item in enumerate(value[:_SAMPLED]):
            yield from _describe(f"{name}.{number}", item)
    elif isinstance(value, DataLoader):
        yield f"{DATA}`{name}`", _digest([_contents(part) for part in parts_of(value)[1:]] + [_sample(value.dataset)])
        yield f"{name}.batch_size", str(value.batch_size)
    elif isinstance(value, torch.nn.Module):
        module = unwrap_module(value)
        shapes = [(key, tuple(p.shape)) for key, p in module.named_parameters() if is_raw(p)]
        yield f"the shapes of `{name}`", _digest(shapes)
        foreign = {key for framework in frameworks.frameworks() for key in framework.own_attributes}
        own = [(m, {key: found for key, found in vars(m).items() if key not in foreign}) for m in module.modules()]
        yield f"the layers of `{name}`", _digest([(type(m).__name__, *_numbers(values)) for m, values in own[1:]])
        yield from _attributes(name, own[0][1])
    elif isinstance(value, torch.optim.Optimizer):
        yield name, type(value).__name__
        for number, group in enumerate(value.param_groups[:_SAMPLED]):
            yield from _attributes(f"{name}.param_groups.{number}", {**group, "params": ..., "param_names": ...})
    elif value is not None:
        yield name, type(value).__name__
        yield from _attributes(name, value if isinstance(value, Mapping) else getattr(value, "__dict__", {}))


def _attributes(owner: str, values: Mapping[Any, Any]) -> Iterator[tuple[str, str]]:
    for name, value in list(values.items())[: 4 * _SAMPLED]:
        if not str(name).startswith("_") and name != "training" and (text := _plain(value, str(name))) is not None:
            yield f"{owner}.{name}", text


def _numbers(attributes: Mapping[str, Any]) -> list[float]:
    return [value for value in attributes.values() if type(value) in (int, float) and not _is_clock(value)]


def _contents(part: Any) -> list[tuple[str, Any]]:
    """Of a dataset or a sampler. A sampler's epoch and share are left out: they are not the call's."""
    left_out = ("epoch", "num_replicas", "num_samples", "total_size")
    own = [(name, value) for name, value in vars(part).items() if not name.startswith("_") and name not in left_out]
    return [(name, _sample(value)) for name, value in own if not _STAMP_NAME.search(name)]


def _sample(value: Any, depth: int = _DEEPEST) -> Any:
    """Its length and a few of its values, if it is data that lies in memory."""
    if type(value) is torch.Tensor or type(value).__module__ == "numpy":
        if (isinstance(value, torch.Tensor) and not (is_raw(value) and value.is_cpu)) or not hasattr(value, "ndim"):
            return None
        rows = value[:: max(1, len(value) // _SAMPLED)][:_SAMPLED] if value.ndim else value
        for _ in range(value.ndim - 1 if all(value.shape) else 0):
            rows = rows[:, rows.shape[1] // 2]
        return tuple(value.shape), None if value.dtype == "O" else rows.tolist()
    if isinstance(value, list | tuple | range):
        items = value[:: max(1, len(value) // _SAMPLED)][:_SAMPLED]
        return len(value), [_sample(item, depth - 1) for item in items] if depth else None
    if isinstance(value, dict):
        return len(value), [_sample(v, depth - 1) for _, v in zip(range(8 * bool(depth)), value.values(), strict=False)]
    return _scalar(value)


def _plain(value: Any, name: str = "", depth: int = _DEEPEST) -> str | None:
    """A setting as text. None for a value that is no setting."""
    if _STAMP_NAME.search(name):
        return None
    if isinstance(value, Namespace | SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type)):
        value = getattr(value, "__dict__", {})
    if type(value) is dict and depth and len(value) <= 4 * _SAMPLED:
        text = repr({key: _plain(item, key, depth - 1) for key, item in value.items() if isinstance(key, str)})
    elif isinstance(value, list | tuple) and depth and len(value) <= _SAMPLED:
        items = [_plain(item, "", depth - 1) for item in value]
        if items and not any(items):
            return None
        text = f"[{', '.join(item or '...' for item in items)}]"
    elif (found := _scalar(value)) is None:
        return None
    else:
        text = found
    return text if len(text) <= _SHOWN else f"{text[: _SHOWN - 20]}... ({_digest(text)})"


def _scalar(value: Any) -> str | None:
    if isinstance(value, str | os.PathLike):
        return None if _STAMP.search(text := str(value)) else repr(text)
    if type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0:
        value = value.item()
    return repr(value) if value is None or (isinstance(value, int | float) and not _is_clock(value)) else None


def is_stamp(name: str, value: Any) -> bool:
    """Whether a plain value looks like a time or an id."""
    return bool(_STAMP_NAME.search(name)) or (not isinstance(value, list | tuple | dict) and _scalar(value) is None)


def _is_clock(value: float) -> bool:
    # A reading of the monotonic clock is a float with many digits, close to the present one.
    monotonic = isinstance(value, float) and abs(value - time.monotonic()) < 3600 and len(repr(value)) > 10
    return (monotonic and value > 10) or time.time() - _YEAR < value < time.time() + _YEAR


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode(errors="backslashreplace"))
