"""Follows the pulses of one attempt, warns, and says when it hangs."""

from __future__ import annotations

import os
import signal
import textwrap
import time
from dataclasses import dataclass

from safelaunch import messages as m
from safelaunch import processes
from safelaunch.text import name_ranks, say

from . import hangs
from .crew import Crew, Member
from .failures import tidy_stack
from .job import Job
from .stragglers import Stragglers

_DUMP_SECONDS = 0.5
_DUMP_POLL_SECONDS = 0.005  # a signal handler writes the dump, and can announce it in no other way


@dataclass(frozen=True)
class Hang:
    finding: hangs.Finding
    stacks: str
    waiting: dict[int, str]
    since: float


class Watchdog:
    def __init__(self, job: Job, crew: Crew, attempt: int) -> None:
        self._job, self._crew, self._attempt = job, crew, attempt
        self._stragglers = Stragglers()
        self._beat = 0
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
        self._next_look = now + m.PULSE_SECONDS - (now - m.PULSE_SECONDS / 4) % m.PULSE_SECONDS  # just after a beat
        self._note_progress()
        self._look_for_stragglers()
        ranks = self.ranks()
        self._show_exceptions(ranks)
        finding = hangs.assess(ranks, self._job.options.hang_timeout, self._job.longest_pause)
        if finding is not None and finding.fatal:
            return self.describe(finding, ranks)
        if finding is not None and not self._warned:
            self._warned = True
            self._job.run.event("hang_suspected", self._attempt, finding.message)
            stacks = textwrap.indent(self._stacks(ranks, finding), "  ")
            say(f"warning: {finding.message}. It may only be slow, so the job goes on\n{stacks.rstrip()}")
        return None

    def ranks(self) -> list[hangs.Seen]:
        now = time.monotonic()
        ranks = []
        for member in self._crew:
            heard = member.channel is None or now - member.heard_at <= hangs.SILENT_SECONDS
            waits_at_exit = heard and member.pulse is not None and member.pulse.waiting_in is not None
            ended = member.exit_code == 0 or (member.ended and not waits_at_exit)
            silent = not heard and not ended
            stopped = silent and processes.is_stopped(member.peer_pid)
            ranks.append(hangs.Seen(member.rank, member.pulse, now - member.progress_at, silent, ended, stopped))
        return ranks

    def describe(self, finding: hangs.Finding, ranks: list[hangs.Seen]) -> Hang:
        waiting = {seen.rank: seen.place for seen in ranks if seen.waits and seen.rank != finding.rank}
        return Hang(finding, "" if finding.fault else self._stacks(ranks, finding), waiting, self._progress_at)

    def _note_progress(self) -> None:
        if (latest := max(member.progress_at for member in self._crew)) > self._progress_at:
            self._job.longest_pause = max(self._job.longest_pause, latest - self._progress_at)
            self._progress_at, self._warned = latest, False

    def _look_for_stragglers(self) -> None:
        pulses = {member.rank: member.pulse for member in self._crew if member.pulse is not None}
        beats = {pulse.beat for pulse in pulses.values()}
        if len(pulses) == len(self._crew.members) and len(beats) == 1 and (beat := beats.pop()) != self._beat:
            self._beat = beat
            if (found := self._stragglers.observe(pulses)) is not None:
                text = f"rank {found[0]} is a straggler: the others wait for it {found[1]:.0%} of the time"
                self._job.warn(text, topic=f"straggler {found[0]}")

    def _show_exceptions(self, ranks: list[hangs.Seen]) -> None:
        for seen in ranks:
            fault = seen.pulse.handling if seen.pulse is not None and seen.waits else None
            if fault is not None and not fault.from_peer and fault.message not in self.shown and seen.quiet_for >= 1:
                self.shown.add(fault.message)
                traceback = textwrap.indent(fault.traceback.rstrip(), "  ")
                say(f"rank {seen.rank} is waiting in {seen.place} while it handles this exception:\n{traceback}")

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
            return self._dump(member, member.peer_pid, wake=seen.stopped and finding.fatal)
        if seen.pulse is None:
            return ""
        stack = seen.pulse.stack
        if seen.pulse.loading and seen.rank == finding.rank:
            for pid in processes.descendants(member.peer_pid):
                if " in fetch\n" in (dump := self._dump(member, pid, wake=False)):
                    stack += f"its loader worker, process {pid}:\n{dump}"
        return stack

    def _dump(self, member: Member, pid: int, wake: bool) -> str:
        """Through faulthandler, which needs neither the GIL nor the control thread."""
        if not processes.catches(pid, m.DUMP_SIGNAL):
            return ""
        start = os.fstat(member.stack_file).st_size
        for number in (m.DUMP_SIGNAL, signal.SIGCONT) if wake else (m.DUMP_SIGNAL,):
            processes.send(pid, number)
        if wake:
            member.heard_at = time.monotonic()  # it can answer a census now
        deadline, size = time.monotonic() + _DUMP_SECONDS, start
        while time.monotonic() < deadline:
            self._crew.loop.until(lambda: False, _DUMP_POLL_SECONDS)
            if start < size == os.fstat(member.stack_file).st_size:
                break
            size = os.fstat(member.stack_file).st_size
        return tidy_stack(os.pread(member.stack_file, size - start, start).decode(errors="replace"))
