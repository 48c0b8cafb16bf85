"""What the storage is owed: the records of attempts that began without it, and then the held checkpoints in order."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from ..leader.context import LeaderContext
from ..meter import metered
from ..protocol.membership import Opening
from ..topic import Topic
from .held import HeldCheckpoint
from .held_checkpoints import HeldCheckpoints
from .movement import STALLED, Movement
from .shares import cause
from .write_behind import WriteBehind

HEAD_START_SECONDS = 5.0  # at most: a write waits for the ranks to resume, with which it would compete for the cores
_QUIET_SECONDS = 10.0  # without a move, after which the user is warned
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # between tries
_ASK_SECONDS = 0.5  # between looks for nodes that have come with a missing file


class Backlog:
    """It does one thing at a time and tries it until it succeeds. Only `flush` waits."""

    def __init__(self, context: LeaderContext, held: HeldCheckpoints) -> None:
        self.saved: Topic[[HeldCheckpoint]] = Topic()  # whoever hears it takes the name off the ledger
        self.lost: Topic[[str]] = Topic()  # with the name of one that can no longer be written
        self.emptied: Topic[[]] = Topic()
        self.problem: str | None = None  # of the last try
        self._context, self._clock, self._held = context, context.clock, held
        self._quiet_seconds = min(_QUIET_SECONDS, context.settings.rescue_timeout / 2)
        self._movement: Movement | None = None  # of the try in progress
        self._writing: HeldCheckpoint | None = None
        self._turns: list[Future[None]] = []
        self._not_before, self._pause = 0.0, _FIRST_PAUSE
        self._head_start_until = 0.0
        self._asking = self._closed = False

    @property
    def owes(self) -> bool:
        return bool(self._context.ledger.held or self._context.ledger.unrecorded)

    def give_head_start(self) -> None:
        self._head_start_until = self._clock.now() + HEAD_START_SECONDS
        self._clock.later(HEAD_START_SECONDS, self.go_on)

    def end_head_start(self) -> None:
        self._head_start_until = 0.0
        self.go_on()

    def turn(self) -> Future[None]:
        """For a checkpoint that is to go straight to the storage. It is done when nothing is owed, or a try fails."""
        self._turns.append(turn := Future[None]())
        self.go_on()
        return turn

    def flush(self, tries: int = 1) -> bool:
        """Wait for as long as the writes move. Returns whether nothing is owed."""
        clock = self._clock
        if self._context.ledger.held:
            self._held.gather()
        while self.owes and tries and not clock.hurried:
            turn = self.turn()
            with metered("saving", None, lambda: self._movement.nbytes if self._movement else 0):
                clock.until(lambda: turn.done() or clock.hurried)  # noqa: B023
            tries = 0 if self.problem == STALLED else tries - 1
        return not self.owes

    def give_up_broken(self) -> None:
        """Those of which no node has some file are lost. One that is being written may have come far enough."""
        for name in self._context.ledger.held:
            if self._held.find(name) is None and (self._writing is None or self._writing.name != name):
                self._held.drop(name)
                self.lost.emit(name)

    def drop(self, name: str) -> None:
        """It is no longer wanted."""
        if self._writing is not None and self._writing.name == name:
            self._stop_try()
        self._held.drop(name)
        self._clock.post(self.go_on)

    def close(self) -> None:
        self._closed = True
        self._stop_try()

    # The tries.

    def go_on(self) -> None:
        """Begin the next, if it is time."""
        context, ledger, now = self._context, self._context.ledger, self._clock.now()
        if self._closed or self._movement is not None:
            return
        if not self.owes:
            self.problem = None
            self._grant_turns()
            self.emptied.emit()
        elif now < self._not_before and not self._turns:
            pass
        elif ledger.unrecorded:
            self._record(ledger.unrecorded)
        elif (held := self._held.find(ledger.held[0])) is None:
            self._look_for_files()
        elif now >= self._head_start_until or self._turns:
            self._writing = held
            WriteBehind(context, held, *self._begin_try(context.checkpoints.directory / held.name))

    def _look_for_files(self) -> None:
        """While nodes are missing, those that come may bring them."""
        context, all_answered = self._context, self._held.inquire()
        is_training = context.node.attempt is not None and all(peer.lost is None for peer in context.group.roster)
        if self._turns or (all_answered and is_training):
            self.give_up_broken()
        if not context.ledger.held or self._held.find(context.ledger.held[0]) is not None:
            self.go_on()
        elif not self._asking:
            self._asking = True
            self._clock.later(_ASK_SECONDS, self._ask_again)

    def _ask_again(self) -> None:
        self._asking = False
        self.go_on()

    def _record(self, openings: tuple[Opening, ...]) -> None:
        context, history = self._context, self._context.checkpoints.history
        (movement, end), launch = self._begin_try(history.directory), context.ledger.launch

        def note(done: Future[bool]) -> None:
            try:
                is_ours = done.result()
            except OSError as error:
                end(cause(error))
                return
            if is_ours and not movement.closed:
                context.group.amend(unrecorded=tuple(o for o in context.ledger.unrecorded if o not in openings))
            elif openings[-1] in context.ledger.unrecorded and context.node.attempt is not None and not is_ours:
                context.group.supersede()
            end(None if is_ours else "another leader has claimed this attempt")

        self._clock.then(movement.watched(lambda: history.catch_up(launch, openings)), note)

    def _begin_try(self, folder: Path) -> tuple[Movement, Callable[[str | None], None]]:
        movement = self._movement = Movement(self._context.group, folder, self._context.settings.rescue_timeout)
        end = functools.partial(self._end_try, movement)
        movement.stopped.subscribe(lambda: end(STALLED))
        self._clock.post(lambda: self._watch(movement, -1))
        return movement, end

    def _watch(self, movement: Movement, moves: int) -> None:
        if movement.closed:
            return
        if movement.moves == moves:
            self._warn(f"the storage has taken nothing for {self._quiet_seconds:g} s")
            if self.problem == STALLED and not movement.nbytes:  # it has had its time
                self._grant_turns()
        self._clock.later(self._quiet_seconds, functools.partial(self._watch, movement, movement.moves))

    def _stop_try(self) -> None:
        if self._movement is not None:
            self._movement.close()
        self._movement = self._writing = None

    def _end_try(self, movement: Movement, problem: str | None) -> None:
        if movement is not self._movement:
            return
        held = self._writing
        self._stop_try()
        if problem is None:
            self.problem, self._not_before, self._pause = None, 0.0, _FIRST_PAUSE
            if held is not None:
                self.saved.emit(held)
        elif held is None or held.whole:
            self.problem, self._not_before = problem, self._clock.now() + self._pause
            self._clock.later(self._pause, self.go_on)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._warn(problem)
            self._grant_turns()
        self.go_on()

    def _grant_turns(self) -> None:
        turns, self._turns = self._turns, []
        for turn in turns:
            turn.set_result(None)

    def _warn(self, problem: str) -> None:
        context, ledger, newest = self._context, self._context.ledger, self._held.newest
        if newest is not None and not context.console.has_warned(topic := f"not durable {newest.name}"):
            step, since = newest.checkpoint.manifest.step, f" after step {ledger.step}" if ledger.latest else ""
            text = f"nothing{since} is durable yet: {problem}. Step {step} is held in memory until it can be written"
            context.console.warn(text, topic)
            context.run.event("not_durable", ledger.attempt, problem, step=step)
