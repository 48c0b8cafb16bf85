"""Reads the value of one flag."""

from __future__ import annotations

import argparse
import os
import re
from importlib.util import find_spec

from safelaunch.locations import BucketPath, is_url, parse_location
from safelaunch.text import shorten

from ..diagnosis.hangs import Timeout
from ..saving.schedule import Interval

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}
MOST_SECONDS = 10**9  # 31 years. Much more overflows the clocks of locks and sockets
_MOST_STEPS = 10**12
_ON_NONFINITE = ("warn", "rewind", "stop")


def duration(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)([smh]?)", text.strip())
    if match is None or float(match[1]) <= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration; write 90, 90s, 10m or 2h")
    if (seconds := float(match[1]) * _SECONDS[match[2]]) > MOST_SECONDS:
        raise argparse.ArgumentTypeError(too_long(text))
    return seconds


def too_long(text: str) -> str:
    return f"{shorten(text, 40)!r} is not a duration of at most {MOST_SECONDS:,} seconds"


def interval(text: str) -> Interval:
    text = text.strip().lower()
    if text == "off":
        return Interval()
    if match := re.fullmatch(r"0*([1-9]\d*) ?steps?", text):
        if float(match[1]) > _MOST_STEPS:
            raise argparse.ArgumentTypeError(f"{shorten(text, 40)!r} is more than {_MOST_STEPS:,} steps")
        return Interval(steps=int(match[1]))
    if re.fullmatch(r"[\d.]+[smh]", text):
        return Interval(seconds=duration(text))
    raise argparse.ArgumentTypeError(f"{text!r} is not an interval; write it with its unit, as 10m or 500steps, or off")


def interval_or_auto(text: str) -> Interval:
    return Interval(auto=True) if text.strip().lower() == "auto" else interval(text)


def hang_timeout(text: str) -> Timeout:
    word = text.strip().lower()
    return Timeout(auto=word == "auto") if word in ("auto", "off") else Timeout(duration(word))


def node_timeout(text: str) -> float:
    if (seconds := duration(text)) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is below 2 s, the shortest lease that etcd grants")
    return seconds


def port(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 65536:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def folder(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not the path of a folder")
    found = parse_location(text)
    return str(found) if isinstance(found, BucketPath) else os.path.expanduser(text)


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,12}", text.strip()):
        raise argparse.ArgumentTypeError(f"{shorten(text, 40)!r} is not a whole number of at most 12 digits")
    return int(text)


def step_or_folder(text: str) -> int | str:
    if re.fullmatch(r"[-+]?[0-9]+", text.strip()):
        return count(text)
    return place if is_url(place := folder(text)) else os.path.abspath(place)


def on_nonfinite(text: str) -> str:
    if (word := text.strip().lower()) not in _ON_NONFINITE:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_ON_NONFINITE)}")
    return word


def modules(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(",") if name.strip())
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")) or find_spec(name.partition(".")[0]) is None:
            raise argparse.ArgumentTypeError(f"{name!r} is not an installed module")
    return names
