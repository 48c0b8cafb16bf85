"""Wording that the agent's and the workers' messages share."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterable, Sequence


def say(text: str) -> None:
    """Tell the user. A closed terminal must not stop a rescue."""
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"safelaunch: {text}\n")
        sys.stderr.flush()


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', or 'ranks 0, 2-7'."""
    ordered = sorted(set(ranks))
    spans = []
    for _, group in itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in group]
        spans.append(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}")
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(spans)}"


def some(items: Sequence[str], most: int = 3, separator: str = ", ") -> str:
    more = f"{separator}and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + more


def size(nbytes: float) -> str:
    for unit in ("KiB", "MiB", "GiB"):
        nbytes /= 1024
        if nbytes < 1024:
            return f"{nbytes:.1f} {unit}"
    return f"{nbytes / 1024:.1f} TiB"
