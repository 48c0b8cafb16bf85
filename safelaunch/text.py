"""Wording that the agent's and the workers' messages share."""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
from collections.abc import Iterable, Sequence

from . import cursor

_MOST_SAID = 200_000
_ERASE = "\r\x1b[K"
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_status = False


def say(text: str) -> None:
    """Tell the user. A closed terminal must not stop a rescue."""
    with contextlib.suppress(OSError, ValueError):
        start = _ERASE if _status else _fresh_line()
        sys.stderr.write(f"{start}safelaunch: {printable(shorten(text, _MOST_SAID))}\n")
        sys.stderr.flush()


def show_status(text: str) -> None:
    """On a terminal: a line that the next one replaces. An empty one clears it."""
    global _status
    shown, _status = _status, bool(text)  # first, since another thread may `say` something as soon as this shows
    with contextlib.suppress(OSError, ValueError):
        if text or shown:
            sys.stderr.write(f"{'' if shown else _fresh_line()}{_ERASE}safelaunch: {text}\r" if text else _ERASE)
            sys.stderr.flush()
            if not text and cursor.current is not None:
                cursor.current.note(False)


def _fresh_line() -> str:
    return "\n" if cursor.current is not None and cursor.current.is_mid_line() else ""


def shorten(text: str, most: int) -> str:
    """Keeps `most` characters, from the head and the tail."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [... {len(text) - most:,} characters cut ...] {text[len(text) - most // 2 :]}"


def printable(text: str) -> str:
    """Control characters are spelled out, so that a message cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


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
