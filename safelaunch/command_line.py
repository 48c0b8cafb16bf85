"""A launch's command line as it is stored and shown: with no secret in it, and of a bounded length."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Sequence

import xxhash

HIDDEN = "<hidden>"  # and no digest, from which a weak password could be guessed
_MOST_STORED, _MOST_SHOWN, _CONTEXT = 8192, 160, 30  # characters

_SECRET_WORDS = frozenset(
    "password passwd pwd passphrase pass secret secrets credential credentials auth authorization cookie "  # noqa: SIM905
    "apikey accesskey secretkey authtoken apitoken accesstoken signature sig dsn webhook".split()
)
_OF_A_VOCABULARY = frozenset({"pad", "bos", "eos", "unk", "sep", "cls", "mask", "per", "stop", "start", "end"})
_OF_A_TABLE = frozenset({"sort", "text", "label", "image", "input", "target", "data", "metric", "state", "cache"})
_NAME = re.compile(r"""([A-Za-z_][\w.-]{0,80})["']?\s*[=:]\s*""")
_VALUE = re.compile(r""""(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|(?:Bearer |Basic )?[^\s,&}\]"']+""")
_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")
_ISSUED = re.compile(
    r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w+|glpat-[\w-]+|xox[a-z]-[\w-]+"
    r"|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]*)"
)


def names_a_secret(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    before, last = ["", "", *words][-2:]
    if last in ("token", "key"):
        return before not in (_OF_A_VOCABULARY if last == "token" else _OF_A_TABLE)
    return last in _SECRET_WORDS or not {"password", "secret"}.isdisjoint(words)


def without_secrets(text: str) -> str:
    """Hides the values of secrets' names, as in `key=...` or in JSON, a URL's login, and tokens of well-known forms."""
    text, position = _ISSUED.sub(HIDDEN, _IN_URL.sub(HIDDEN, text)), 0
    while name := _NAME.search(text, position):
        position = name.end()
        if names_a_secret(name[1]) and (value := _VALUE.match(text, position)):
            text = text[:position] + HIDDEN + text[value.end() :]
    return text


def recorded(words: Sequence[str]) -> tuple[str, ...]:
    """The words with their secrets hidden. A digest stands for whatever exceeds the bound."""
    safe = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, _ = word.partition("=")
        if re.fullmatch(r"-[\w.-]+", before) and names_a_secret(before) and not word.startswith("--"):
            safe.append(HIDDEN)
        elif equals and re.fullmatch(r"[-+\w.]+", name) and names_a_secret(name):
            safe.append(f"{name}={HIDDEN}")
        else:
            safe.append(without_secrets(word))
    room = _MOST_STORED
    for number, word in enumerate(safe):
        if len(word) >= room:
            rest = xxhash.xxh3_64_hexdigest(repr(safe[number:]).encode(errors="backslashreplace"))
            return (*safe[:number], f"{word[:room]}... ({rest})")
        room -= len(word) + 1
    return tuple(safe)


def differences(then: Sequence[str], now: Sequence[str]) -> tuple[str, str]:
    """Both command lines, with `...` for what they have in common. A changed value keeps its flag."""
    old, new = _options(then), _options(now)
    sides: tuple[list[str], list[str]] = [], []
    for kind, a, b, c, d in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        parts = ("...", "...") if kind == "equal" else around_difference(" ".join(old[a:b]), " ".join(new[c:d]))
        for side, part in zip(sides, parts, strict=True):
            side += [part] if part and [part] != side[-1:] else []
    return f"`{' '.join(sides[0])}`", f"`{' '.join(sides[1])}`"


def _options(words: Sequence[str]) -> list[str]:
    options: list[str] = []
    for before, word in zip(["", *words], words, strict=False):
        shown = shlex.quote(word).replace("\n", "\\n")
        if re.fullmatch(r"--?[A-Za-z][\w.-]*", before) and not word.startswith("--"):
            options[-1] += f" {shown}"
        else:
            options.append(shown)
    return options


def around_difference(old: str, new: str) -> tuple[str, str]:
    """Long texts are cut to the part where they begin to differ."""
    if max(len(old), len(new)) <= _MOST_SHOWN:
        return old, new
    common = next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
    start = max(0, common - _CONTEXT)

    def cut(text: str) -> str:
        return "..." * (start > 0) + text[start : start + _MOST_SHOWN] + "..." * (len(text) > start + _MOST_SHOWN)

    return cut(old), cut(new)
