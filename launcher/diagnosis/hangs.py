"""Whether a job hangs, and because of whom. Pure functions of the ranks' pulses and the time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from safelaunch.messages import PULSE_SECONDS, Fault, Pulse
from safelaunch.text import name_ranks

# Seconds without progress on any rank. Where there is a factor too, it applies to the longest pause that the run has
# come back from, and the longer time counts.
EXCEPTION_SECONDS = 3.0  # all wait, and one does so in an exception handler
PROVEN_SECONDS = 10.0  # all wait, for something that cannot come
WARN_SECONDS, WARN_FACTOR = 60.0, 5
LOADER_SECONDS, LOADER_FACTOR = 1800.0, 20
ALL_SILENT_SECONDS = 960.0  # on NCCL: the soonest that torch's heartbeat monitor ends a rank whose watchdog is stuck
SILENT_SECONDS = 3 * PULSE_SECONDS

_WORLD = "0"  # the name of the default process group


@dataclass(frozen=True)
class Timeout:
    """`--hang-timeout`. With neither field set it is off."""

    seconds: float | None = None
    auto: bool = False


@dataclass(frozen=True)
class Seen:
    """One rank, as of its last pulse."""

    rank: int
    pulse: Pulse | None
    quiet_for: float  # since it last made progress
    silent: bool = False  # its pulses have ceased
    ended: bool = False  # its script has returned
    stopped: bool = False  # by SIGSTOP or a terminal
    unheard_for: float = math.inf  # since its last pulse

    @property
    def waits(self) -> bool:
        return not (self.ended or self.silent) and self.pulse is not None and self.pulse.waiting_in is not None

    @property
    def has_joined(self) -> bool:
        """Whether it waits, or has a collective in flight while its main thread is elsewhere."""
        in_flight = self.pulse is not None and self.pulse.collective is not None
        return self.waits or (in_flight and not (self.ended or self.silent))

    @property
    def place(self) -> str:
        assert self.pulse is not None
        return self.pulse.collective.name if self.pulse.collective else self.pulse.waiting_in or ""


@dataclass(frozen=True)
class Finding:
    rank: int  # the culprit
    message: str
    fatal: bool = True
    fault: Fault | None = None  # the exception behind it


def assess(ranks: Sequence[Seen], timeout: Timeout, longest_pause: float) -> Finding | None:
    live = [seen for seen in ranks if not seen.ended]
    if not any(seen.pulse for seen in live):
        return None
    stall, waiters = min(seen.quiet_for for seen in ranks), [seen for seen in live if seen.waits]
    all_wait = len(waiters) == len(live) and not _may_be_transferring(waiters)
    if all_wait and stall >= EXCEPTION_SECONDS and (found := _behind_exception(waiters)) is not None:
        return found
    for seen in live:
        # A receive may be posted long before it is needed. Its time runs only while the rank waits for it.
        pending = seen.pulse.collective if seen.pulse and seen.has_joined else None
        if pending and (seen.waits or pending.number) and seen.quiet_for >= pending.timeout:
            return blame(ranks, f"the process group's timeout of {pending.timeout:.0f} s has run out")
    if any(seen.pulse.in_long_section for seen in live if seen.pulse):
        return None

    quiet = f"no rank has made progress for {stall:.0f} s"
    begun = any(seen.has_joined for seen in live) or any(seen.pulse.trained for seen in live if seen.pulse)
    if timeout.seconds is not None:
        return blame(ranks, quiet) if begun and stall >= timeout.seconds else None
    if not timeout.auto or not begun:
        return None
    deserted = len(live) < len(ranks) and not _among_themselves(waiters)
    if all_wait and (deserted or _mismatched(waiters)) and stall >= PROVEN_SECONDS:
        return blame(ranks, quiet)
    if stall >= ALL_SILENT_SECONDS and all(s.silent and not s.stopped and s.pulse and s.pulse.on_nccl for s in live):
        return blame(ranks, quiet)  # no rank could tell of an error or a timeout
    if stall < max(WARN_SECONDS, WARN_FACTOR * longest_pause):
        return None
    # A rank that is merely elsewhere may be validating, compiling or saving. One that is stopped is not.
    # How long ranks may wait in a collective is for the group's timeout to say. A loader has none by default.
    loading = any(seen.pulse.loading for seen in live if seen.pulse)
    overdue = loading and stall >= max(LOADER_SECONDS, LOADER_FACTOR * longest_pause)
    return blame(ranks, quiet, fatal=overdue or (bool(waiters) and any(seen.stopped for seen in live)))


def is_calm(pulses: Iterable[Pulse], stall: float, timeout: Timeout) -> bool:
    """A quick test that `assess` would find nothing. `stall` is the time since any rank made progress."""
    soon = min(EXCEPTION_SECONDS, math.inf if timeout.seconds is None else timeout.seconds)
    return stall < soon and not any(pulse.collective or pulse.handling for pulse in pulses)


def _behind_exception(waiters: Sequence[Seen]) -> Finding | None:
    """A rank that waits in an exception handler, unless all are in one collective, which a handler may well join."""
    calls = {seen.pulse.collective or seen.pulse.waiting_in for seen in waiters if seen.pulse}
    for seen in waiters:
        if seen.pulse and (fault := seen.pulse.handling) and not fault.from_peer and len(calls) > 1:
            return Finding(seen.rank, fault.message, fault=fault)
    return None


def _may_be_transferring(waiters: Sequence[Seen]) -> bool:
    """Whether two waits may be the ends of one long transfer. gloo does not record what a bare wait is for."""
    places = Counter(seen.place.partition(" ")[0] for seen in waiters)  # NCCL's are such as "send 0->1"
    return bool(places["send"]) + bool(places["recv"]) + places["Work.wait"] + places["batch_isend_irecv"] >= 2


def _among_themselves(waiters: Sequence[Seen]) -> bool:
    """Whether all are in one collective of a smaller group, which may be a long one that needs no other rank."""
    calls = {seen.pulse.collective for seen in waiters if seen.pulse}
    return len(waiters) > 1 and len(calls) == 1 and all(c and c.number and c.group != _WORLD for c in calls)


def _mismatched(waiters: Sequence[Seen]) -> bool:
    names: dict[tuple[str, int], str] = {}
    pending = [seen.pulse.collective for seen in waiters if seen.pulse and seen.pulse.collective]
    return any(names.setdefault((call.group, call.number), call.name) != call.name for call in pending if call.number)


def blame(ranks: Sequence[Seen], because: str, fatal: bool = True) -> Finding:
    waiting = waiting_ranks(ranks)
    waiters = [seen for seen in ranks if seen.rank in waiting]
    if absent := [seen for seen in ranks if seen.rank not in waiting]:
        # A rank that has ended is no culprit while another is stuck, and in a chain the first to stop is.
        culprit = min(
            absent, key=lambda s: (s.ended, not s.stopped, not s.silent, s.has_joined, -round(s.quiet_for), s.rank)
        )
        what = _state_of(culprit)
    else:
        # The odd one out. In a tie, the step's own collectives are likelier to be where they belong.
        company = Counter(seen.place for seen in waiters)
        culprit = min(waiters, key=lambda s: (company[s.place], _is_routine(s), s.rank))
        what = f"waits in {culprit.place}" + (", which does not match the others" if len(company) > 1 else "")
    places: dict[str, list[int]] = {}
    for seen in waiters:
        if seen is not culprit:
            places.setdefault(seen.place, []).append(seen.rank)
    others = [f"{name_ranks(found)} {'waits' if len(found) == 1 else 'wait'} in {at}" for at, found in places.items()]
    return Finding(culprit.rank, "; ".join([f"rank {culprit.rank} {what}", *others, because]), fatal)


def waiting_ranks(ranks: Sequence[Seen]) -> set[int]:
    """One that fell silent in a wait, after the job had stopped, waits too if something else explains the hang."""
    stall, heard = min(seen.quiet_for for seen in ranks), [seen for seen in ranks if seen.waits]
    waiters = heard + [
        seen
        for seen in ranks
        if seen.silent and not seen.stopped and seen.unheard_for < stall - PULSE_SECONDS
        if seen.pulse is not None and seen.pulse.waiting_in is not None
    ]
    return {seen.rank for seen in (waiters if len(waiters) < len(ranks) or _mismatched(waiters) else heard)}


def _is_routine(seen: Seen) -> bool:
    usual = ("backward", "DistributedDataParallel", "all_reduce")
    return seen.pulse is not None and seen.pulse.waiting_in in usual


def _state_of(seen: Seen) -> str:
    if seen.ended:
        return "exited with status 0"
    if seen.stopped:
        return "is stopped by a signal"
    if seen.silent:
        return "does not answer, and probably holds the GIL"
    return "waits for a loader worker" if seen.pulse and seen.pulse.loading else "is stuck"
