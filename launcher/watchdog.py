"""Follows the pulses of one attempt, warns, and says when it hangs."""

from __future__ import annotations

import textwrap
import time
from dataclasses import dataclass

from safelaunch import messages as m
from safelaunch.text import name_ranks

from . import hangs
from .crew import Crew
from .stragglers import Stragglers
from .term import Term


@dataclass(frozen=True)
class Hang:
    finding: hangs.Finding
    stacks: str
    waiting: dict[int, str]
    since: float


class Watchdog:
    def __init__(self, term: Term, crew: Crew, attempt: int) -> None:
        self._term, self._job, self._crew, self._attempt = term, term.job, crew, attempt
        self._stragglers = Stragglers()
        self._beats: set[tuple[str, int]] = set()
        self._progress_at = crew.started_at
        self._warned = False
        self._next_look = 0.0
        self.shown: set[str] = set()  # the exceptions that have been printed

    def seconds_to_next_look(self) -> float:
        return self._next_look - time.monotonic()

    def excuse(self) -> None:
        """The agent itself has held the ranks up."""
        for member in self._crew:
            member.progress_at = member.heard_at = time.monotonic()
        self._progress_at = time.monotonic()

    def look(self) -> Hang | None:
        now = time.monotonic()
        if now < self._next_look:
            return None
        if now - self._next_look > hangs.SILENT_SECONDS and self._next_look:
            self.excuse()  # the whole job was suspended, or the machine was
        if self._job.bootstrap and any(member.running and not member.started for member in self._crew):
            self.excuse()  # its node is importing torch again, for a template that had died
        self._next_look = now + m.PULSE_SECONDS - (now - m.PULSE_SECONDS / 4) % m.PULSE_SECONDS  # just after a beat
        self._note_progress()
        self._look_for_stragglers()
        ranks = self.ranks()
        self._show_exceptions(ranks)
        finding = hangs.assess(ranks, self._job.options.hang_timeout, self._term.longest_pause)
        if finding is not None and finding.fatal:
            return self.describe(finding, ranks)
        if finding is not None and not self._warned:
            self._warned = True
            self._job.run.event("hang_suspected", self._attempt, finding.message)
            stacks = textwrap.indent(self._stacks(ranks, finding), "  ")
            self._term.say(f"warning: {finding.message}. It may only be slow, so the job goes on\n{stacks.rstrip()}")
        return None

    def ranks(self) -> list[hangs.Seen]:
        now = time.monotonic()
        ranks = []
        for member in self._crew:
            heard = not member.connected or now - member.heard_at <= hangs.SILENT_SECONDS
            waits_at_exit = heard and member.pulse is not None and member.pulse.waiting_in is not None
            ended = member.exit_code == 0 or (member.ended and not waits_at_exit)
            silent = not heard and not ended
            stopped = silent and member.stopped
            ranks.append(hangs.Seen(member.rank, member.pulse, now - member.progress_at, silent, ended, stopped))
        return ranks

    def describe(self, finding: hangs.Finding, ranks: list[hangs.Seen]) -> Hang:
        waiting = {seen.rank: seen.place for seen in ranks if seen.waits and seen.rank != finding.rank}
        return Hang(finding, "" if finding.fault else self._stacks(ranks, finding), waiting, self._progress_at)

    def _note_progress(self) -> None:
        if (latest := max(member.progress_at for member in self._crew)) > self._progress_at:
            self._term.longest_pause = max(self._term.longest_pause, latest - self._progress_at)
            self._progress_at, self._warned = latest, False

    def _look_for_stragglers(self) -> None:
        pulses = {member.rank: member.pulse for member in self._crew if member.pulse is not None}
        # Each node has its own clock, so its ranks share an instant that is up to one pulse from another node's.
        beats = {(self._crew.members[rank].peer.node.id, pulse.beat) for rank, pulse in pulses.items()}
        if len(pulses) == len(self._crew.members) and len(beats) == len(self._crew.roster) and not beats & self._beats:
            self._beats = beats
            if (found := self._stragglers.observe(pulses)) is not None:
                text = f"rank {found[0]} is a straggler: the others wait for it {found[1]:.0%} of the time"
                self._job.warn(text, topic=f"straggler {found[0]}")

    def _show_exceptions(self, ranks: list[hangs.Seen]) -> None:
        for seen in ranks:
            fault = seen.pulse.handling if seen.pulse is not None and seen.waits else None
            if fault is not None and not fault.from_peer and fault.message not in self.shown and seen.quiet_for >= 1:
                self.shown.add(fault.message)
                traceback = textwrap.indent(fault.traceback.rstrip(), "  ")
                self._term.say(
                    f"rank {seen.rank} is waiting in {seen.place} while it handles this exception:\n{traceback}"
                )

    def _stacks(self, ranks: list[hangs.Seen], finding: hangs.Finding) -> str:
        """The culprit's first. Ranks with the same stack share an entry."""
        groups: dict[str, list[int]] = {}
        for seen in sorted(ranks, key=lambda seen: seen.rank != finding.rank):
            if not seen.ended and (stack := self._stack_of(seen, finding)):
                groups.setdefault(stack, []).append(seen.rank)
        return "".join(f"{name_ranks(found)}:\n{textwrap.indent(stack, '  ')}" for stack, found in groups.items())

    def _stack_of(self, seen: hangs.Seen, finding: hangs.Finding) -> str:
        member = self._crew.members[seen.rank]
        if seen.silent:
            wake = seen.stopped and finding.fatal
            stack = self._crew.dump(member, loaders=False, wake=wake)
            if wake:
                member.heard_at = time.monotonic()  # it can answer a census now
            return stack
        if seen.pulse is None:
            return ""
        loading = seen.pulse.loading and seen.rank == finding.rank
        return seen.pulse.stack + (self._crew.dump(member, loaders=True, wake=False) if loading else "")
