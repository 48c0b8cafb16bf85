"""Follows the pulses of one attempt, warns, and says when it hangs."""

from __future__ import annotations

import math
import textwrap
from dataclasses import dataclass

from safelaunch import messages as m
from safelaunch.text import name_ranks

from ..leader.context import LeaderContext
from ..leader.rank_state import RankState
from ..leader.ranks import Ranks
from . import hangs
from .stragglers import Stragglers


@dataclass(frozen=True)
class Hang:
    finding: hangs.Finding
    stacks: str
    waiting: dict[int, str]
    since: float
    mute: frozenset[int]  # the ranks that probably hold the GIL, and will answer nothing
    woken: bool  # a stopped rank was continued for its stack, so the job may have moved on


def _last_pulse(state: RankState) -> m.Pulse | None:
    """A rank in which a collective has raised counts as waiting in it, though a pulse may have shown it come out."""
    pulse, waited, fault = state.heartbeat.pulse, state.heartbeat.waited, state.failure.fault
    has_raised = fault is not None and fault.from_peer and not fault.aside
    return waited if has_raised and pulse is not None and waited is not None and waited.moves == pulse.moves else pulse


class Watchdog:
    def __init__(self, context: LeaderContext, ranks: Ranks) -> None:
        self.longest_pause = context.ledger.longest_pause  # without progress, that the job has come back from
        self._context, self._clock, self._console, self._ranks = context, context.clock, context.console, ranks
        self._stragglers = Stragglers()
        self._beats: set[tuple[str, int]] = set()
        self._progress_at = ranks.started_at
        self._warned = False
        self._next_look = 0.0
        self._shown: set[str] = set()

    def has_shown(self, exception: str) -> bool:
        return exception in self._shown

    def note_shown(self, exception: str) -> None:
        """The traceback of the exception with this message has been printed."""
        self._shown.add(exception)

    def seconds_to_next_look(self) -> float:
        return self._next_look - self._clock.now()

    def excuse(self, seconds: float = math.inf) -> None:
        """Count the last `seconds` towards no hang, since the agent itself has held the ranks up.

        What came before still counts, or a hang would never be found between checkpoints that pause the ranks.
        """
        now = self._clock.now()
        self._ranks.excuse(seconds)
        self._progress_at = min(now, self._progress_at + seconds)
        self._next_look = min(now, self._next_look + seconds)  # `look` still sees a suspension that came before

    def look(self) -> Hang | None:
        now, settings = self._clock.now(), self._context.settings
        if now - self._next_look > hangs.SILENT_SECONDS and self._next_look:
            self.excuse()  # the whole job was suspended, or the machine was
        if settings.bootstrap and any(not state.process.started and state.running for state in self._ranks):
            self.excuse()  # its node is importing torch again, for a template that had died
        self._next_look = now + m.PULSE_SECONDS - (now - m.PULSE_SECONDS / 4) % m.PULSE_SECONDS  # just after a beat
        self._note_progress()
        pulses = {state.rank: pulse for state in self._ranks if (pulse := state.heartbeat.pulse) is not None}
        self._look_for_stragglers(pulses)
        if hangs.is_calm(pulses.values(), self._clock.now() - self._progress_at, settings.hang_timeout):
            return None
        ranks = self.ranks()
        self._show_exceptions(ranks)
        finding = hangs.assess(ranks, settings.hang_timeout, self.longest_pause)
        if finding is not None and finding.fatal:
            return self._confirm(finding, ranks)
        if finding is not None and not self._warned:
            self._warned = True
            self._context.run.event("hang_suspected", self._context.ledger.attempt, finding.message)
            stacks = textwrap.indent(self._stacks(ranks, finding), "  ").rstrip()
            self._console.announce(f"warning: {finding.message}. It may only be slow, so the job goes on\n{stacks}")
        return None

    def ranks(self) -> list[hangs.Seen]:
        now = self._clock.now()
        ranks = []
        for state in self._ranks:
            beat, process = state.heartbeat, state.process
            heard = not process.connected or now - beat.heard_at <= hangs.SILENT_SECONDS
            waits_at_exit = heard and beat.pulse is not None and beat.pulse.waiting_in is not None
            ended = process.exit_code == 0 or (process.ended and not waits_at_exit)
            silent = not heard and not ended
            stopped = silent and beat.stopped
            quiet_for, unheard_for = now - beat.progress_at, now - beat.heard_at
            ranks.append(hangs.Seen(state.rank, _last_pulse(state), quiet_for, silent, ended, stopped, unheard_for))
        return ranks

    def describe(self, finding: hangs.Finding, ranks: list[hangs.Seen]) -> Hang:
        waiting = hangs.waiting_ranks(ranks)
        places = {rank: ranks[rank].place for rank in sorted(waiting - {finding.rank})}
        mute = frozenset(seen.rank for seen in ranks if seen.silent and not seen.stopped) - waiting
        stacks = "" if finding.fault else self._stacks(ranks, finding)
        return Hang(finding, stacks, places, self._progress_at, mute, any(seen.stopped for seen in ranks))

    def _confirm(self, finding: hangs.Finding, ranks: list[hangs.Seen]) -> Hang | None:
        """Returns None if a rank was blamed for its silence, and has been heard since. The next look judges anew."""
        began, culprit = self._clock.now(), ranks[finding.rank]
        if culprit.silent and not culprit.stopped:  # it may only have been its node, or the link to that
            self._ranks.refresh()
            if self._ranks[finding.rank].heartbeat.heard_at > began:
                self.excuse(self._clock.now() - began)
                return None
        return self.describe(finding, ranks)  # only now, since a dump's signal can make a rank let go of the GIL

    def _note_progress(self) -> None:
        if (latest := max(state.heartbeat.progress_at for state in self._ranks)) > self._progress_at:
            self.longest_pause = max(self.longest_pause, latest - self._progress_at)
            self._progress_at, self._warned = latest, False

    def _look_for_stragglers(self, pulses: dict[int, m.Pulse]) -> None:
        if len(pulses) < len(self._ranks):
            return
        # Each node has its own clock, so its ranks share an instant that is up to one pulse from another node's.
        beats = {(state.peer.node.id, pulses[state.rank].beat) for state in self._ranks}
        if len(beats) == len(self._ranks.roster) and not beats & self._beats:
            self._beats = beats
            if (found := self._stragglers.observe(pulses)) is not None:
                text = f"rank {found[0]} is a straggler: the others wait for it {found[1]:.0%} of the time"
                self._console.warn(text, topic=f"straggler {found[0]}")

    def _show_exceptions(self, ranks: list[hangs.Seen]) -> None:
        for seen in ranks:
            fault = seen.pulse.handling if seen.pulse is not None and seen.waits else None
            if fault is not None and not fault.from_peer and fault.message not in self._shown and seen.quiet_for >= 1:
                self._shown.add(fault.message)
                traceback = textwrap.indent(fault.traceback.rstrip(), "  ")
                self._console.announce(
                    f"rank {seen.rank} is waiting in {seen.place} while it handles this exception:\n{traceback}"
                )

    def _stacks(self, ranks: list[hangs.Seen], finding: hangs.Finding) -> str:
        """The ranks' stacks, the culprit's first. Ranks with the same stack share an entry."""
        groups: dict[str, list[int]] = {}
        for seen in sorted(ranks, key=lambda seen: seen.rank != finding.rank):
            if not seen.ended and (stack := self._stack_of(seen, finding)):
                groups.setdefault(stack, []).append(seen.rank)
        return "".join(f"{name_ranks(found)}:\n{textwrap.indent(stack, '  ')}" for stack, found in groups.items())

    def _stack_of(self, seen: hangs.Seen, finding: hangs.Finding) -> str:
        state = self._ranks[seen.rank]
        if seen.silent:
            return self._ranks.dump(state, loaders=False, wake=seen.stopped and finding.fatal)
        if seen.pulse is None:
            return ""
        loading = seen.pulse.loading and seen.rank == finding.rank
        return seen.pulse.stack + (self._ranks.dump(state, loaders=True, wake=False) if loading else "")
