"""The messages by which the template gets ready for a restart: it learns imports, and forks standbys."""

from __future__ import annotations

from dataclasses import dataclass

from .messages import Message

AFTER_VARIABLE = "SAFELAUNCH_LEARN_AFTER"


@dataclass(frozen=True)
class Imported(Message):
    """From a worker that trains: the installed modules that it has had to import since it last said so."""

    likenesses: dict[str, str]  # in the order in which the imports began
    variables: tuple[str, ...]  # all that it has ever had another value for than the template


@dataclass(frozen=True)
class Learn(Message):
    """To the template. It comes with a socket, on which the tutor answers and the learned template then serves."""

    likenesses: dict[str, str]
    variables: tuple[str, ...]


@dataclass(frozen=True)
class Tutoring(Message):
    """From the template: the process that has taken the last `Learn` on."""

    pid: int


@dataclass(frozen=True)
class Learned(Message):
    """From the tutor: process `pid` is a template that holds these modules too. With no modules there is none."""

    tutor: int
    pid: int
    modules: tuple[str, ...]
    variables: tuple[str, ...]  # those that their imports read
    refused: dict[str, str]  # why, for each module that failed the audit itself


@dataclass(frozen=True)
class StandBy(Message):
    """To a template: have this many standbys."""

    count: int


@dataclass(frozen=True)
class StandingBy(Message):
    pid: int
