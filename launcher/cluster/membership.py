"""A node's life in a job of several: find the leader, follow it, and take its place when it is lost."""

from __future__ import annotations

import hmac
from collections.abc import Callable, Sequence
from typing import Protocol

from safelaunch import errors
from safelaunch.errors import FatalError, NodeError, UsageError
from safelaunch.messages import Message

from . import protocol as p
from .keyvalue import StoreRefusedError
from .leadership import GATHER_SECONDS, Leadership, Place
from .network import Link
from .seat import Wish
from .settings import Endpoint

_NEWS_SECONDS = 5.0  # of waiting, after which the user is told for what
_PARTING_SECONDS = 1.0
_DROPPED = "the others have taken this node for lost; it ends its workers, and joins again"
_SHARED_STATUSES = (errors.FINISHED, errors.TRAINING_FAILED, errors.BAD_USAGE)


class Connector(Protocol):
    on_link: Callable[[Link], None]

    def connect(self, address: str, port: int) -> Link: ...


class _OverError(Exception):
    def __init__(self, verdict: p.Verdict) -> None:
        self.verdict = verdict


class Membership:
    def __init__(
        self,
        place: Place,
        network: Connector,
        lead: Callable[[Leadership], int | None],
        roster: Callable[[], Sequence[p.Node] | None],
    ) -> None:
        """`lead` returns this node's exit status, or None if it is deposed. `roster` is the running attempt's."""
        self._place, self._network, self._lead, self._roster = place, network, lead, roster
        self._loop, self._seat, self._duties = place.loop, place.seat, place.duties
        self._term: Leadership | None = None
        self._following: p.Node | None = None
        self._callers: list[tuple[Link, p.Join]] = []
        self._bereft = False  # between losing a leader and finding its heir
        network.on_link = self._on_link

    def run(self) -> p.Verdict:
        """Raises FatalError if this node cannot go on."""
        try:
            while True:
                link = self._seek()
                while link is not None and self._follow(link):
                    link = self._find_heir(link)
                self._duties.obey(p.Finish())
        except _OverError as over:
            return self._stop().verdict if self._loop.signals and over.verdict.status else over.verdict
        finally:
            self._seat.want(None)

    def _end(self, status: int) -> _OverError:
        return _OverError(p.Verdict("", status))

    def _stop(self) -> _OverError:
        return self._end(errors.SIGNAL_BASE + self._loop.signals[0])

    def _end_if_decided(self) -> None:
        """A leader may go between its decision and its last word."""
        if (ledger := self._place.ledger) is not None and ledger.status is not None:
            raise self._end(ledger.status)

    # Callers.

    def _on_link(self, link: Link) -> None:
        def greet() -> None:
            if not link.inbox:
                return
            join, link.on_news = link.inbox.popleft(), link.inbox.clear
            secret = self._place.me.secret.encode()
            if isinstance(join, p.Join) and hmac.compare_digest(str(join.secret).encode(errors="replace"), secret):
                link.trusted, link.on_news = True, lambda: None
                self._callers.append((link, join))
                self._admit_callers()
            else:  # it asks for an agent that had this port before us
                link.send(p.Elsewhere(gone=True))
                link.close()

        link.on_news = greet
        self._loop.later(GATHER_SECONDS, lambda: self._turn_away(link))

    def _admit_callers(self) -> None:
        while self._term is not None and self._callers:
            link, join = self._callers.pop(0)
            if link.lost is None:
                self._term.admit(link, join)

    def _turn_away(self, link: Link) -> None:
        """A caller is held for a while, since it may only have noticed the leader's loss before we did."""
        waiting = [caller for caller in self._callers if caller[0] is link]
        if waiting and self._bereft:
            self._loop.later(GATHER_SECONDS, lambda: self._turn_away(link))
        elif waiting or not link.trusted:
            self._callers = [caller for caller in self._callers if caller[0] is not link]
            link.send(p.Elsewhere())
            link.close()

    def _call(self, node: p.Node) -> Link:
        """Returns a link whose inbox begins with the answer, or that is lost."""
        place, link = self._place, self._network.connect(node.address, node.port)
        link.send(p.Join(place.me, node.secret, dict(place.terms), place.ledger, self._duties.running))

        def interrupted() -> bool:
            return self._loop.hurried or bool(self._loop.signals and not self._duties.busy)

        self._loop.until(lambda: link.inbox or link.lost or interrupted(), place.settings.join_seconds)
        answer = link.inbox[0] if link.inbox else None
        if node.id in place.lost and (link.refused or answer == p.Elsewhere(gone=True)):
            place.dead.add(node.id)
        if isinstance(answer, p.Ledger):
            self._following = node
        else:
            link.close()
        if isinstance(answer, p.Refusal):
            raise UsageError(answer.reason)
        if isinstance(answer, p.Verdict):
            raise _OverError(answer)
        if interrupted():
            raise self._stop()
        return link

    # Finding a leader.

    def _seek(self) -> Link | None:
        """The link to the leader. None once this node has had a term of its own."""
        place, seat, loop = self._place, self._seat, self._loop
        self._end_if_decided()
        began, said = loop.now(), False
        seat.want(wish := place.wish(established=False))
        rounds, problem = seat.rounds, f"{place.store_name} does not answer"

        def has_news() -> bool:
            return bool(loop.signals) or seat.rounds > rounds

        while True:
            loop.until(has_news, 1.0)
            if loop.signals:
                raise self._stop()
            if (verdict := place.verdict()) is not None:
                raise _OverError(verdict)
            if seat.mine:
                self._serve_term(None)
                return None
            fresh, rounds = seat.rounds > rounds, seat.rounds
            if seat.error is not None:
                problem = f"cannot use {place.store_name}: {seat.error}"
            elif fresh and (seat.holder is None or seat.holder.verdict is not None):
                problem = "no node has come with --node-rank 0"
            elif fresh and seat.holder is not None:
                leader = seat.holder.node
                if _admitted(link := self._call(leader)):
                    seat.want(None)
                    return link
                where = Endpoint(leader.address, leader.port)
                problem = f"cannot join the leader {leader.host} at {where}: {link.lost or 'it does not lead'}"
                if place.dead != wish.dead:
                    seat.want(wish := place.wish(established=False))
            self._check_patience(loop.now() - began, problem)
            if not said and loop.now() - began >= _NEWS_SECONDS:
                said = True
                self._duties.note("waiting", f"still trying: {problem}")

    def _check_patience(self, waited: float, problem: str) -> None:
        settings = self._place.settings
        if not self._seat.reached and isinstance(self._seat.error, StoreRefusedError):
            raise UsageError(problem)
        if not self._seat.reached and waited >= settings.contact_seconds:
            raise UnreachableError(f"{problem}; gave up after {settings.contact_seconds:g} s")
        if self._seat.reached and waited >= settings.join_seconds:
            raise NodeError(f"{problem}; gave up after {settings.join_seconds:g} s")

    def _find_heir(self, broken: Link) -> Link | None:
        """No store is needed for this: the survivors must save though the store has gone with the leader."""
        place, leader = self._place, self._following
        assert leader is not None
        self._end_if_decided()
        place.lost.add(leader.id)
        self._bereft, place.bereft_at = True, self._loop.now() - broken.silent * place.settings.node_seconds
        try:
            # It may only have dropped us. A process that is dying can still accept one connection.
            for _ in range(0 if broken.silent or leader.id in place.dead else 2):
                if _admitted(link := self._call(leader)):
                    self._duties.note("dropped", _DROPPED)
                    return link
                if link.inbox and leader.id not in place.dead:
                    return None
                if link.silent or leader.id in place.dead:
                    break
            if place.ledger is None or not place.ledger.running:
                return None
            self._duties.note("leader_lost", f"lost the leader, {leader.host}: {broken.lost or 'it has left'}")
            for heir in place.ledger.heirs:
                if heir.id == place.me.id:
                    break
                if heir.id not in place.lost:
                    if _admitted(link := self._call(heir)):
                        return link
                    if p.Elsewhere() in link.inbox:
                        self._duties.note("dropped", _DROPPED)  # it still has the leader
                        return None
                    place.lost.add(heir.id)
        finally:
            self._bereft = False
        if (roster := self._roster()) is not None:
            self._serve_term(roster)
        return None

    # The two roles.

    def _follow(self, link: Link) -> bool:
        """True if the leader is lost, False if it has dismissed us."""
        loop, duties = self._loop, self._duties
        assert self._following is not None
        self._place.lost.discard(self._following.id)
        duties.attach(link.send)
        warm = told = False

        def must_go() -> bool:
            return bool(loop.signals) and (loop.hurried or not duties.busy)

        def has_news() -> bool:
            return bool(link.inbox or link.lost or must_go() or (loop.signals and not told))

        try:
            while True:
                loop.until(has_news)
                if loop.signals and not told:
                    told = True
                    link.send(p.Leaving(loop.signals[0]))
                if must_go():
                    raise self._stop()
                if not link.inbox:
                    if link.lost is not None:
                        return True
                elif not self._obey(link, link.inbox.popleft()):
                    return self._following.id in self._place.dead  # then it may have left steps for its heir to save
                elif not warm:
                    warm = True
                    duties.warm_up()
                    link.send(p.Warm())
        finally:
            duties.attach(lambda message: None)
            link.close()
            loop.until(lambda: link.lost or not loop.signals or loop.hurried, _PARTING_SECONDS)

    def _obey(self, link: Link, message: Message) -> bool:
        place = self._place
        if isinstance(message, p.Ledger):
            if message.begun or place.ledger is None or not place.ledger.begun:  # else the leader is about to take ours
                try:
                    self._duties.adopt(message)
                except UsageError as error:
                    link.send(p.Objection(str(error)))
                    link.close()
                    self._loop.until(lambda: link.lost, _PARTING_SECONDS)
                    raise
                self._note_ledger(message)
        elif isinstance(message, p.Refusal):
            raise UsageError(message.reason)
        elif isinstance(message, p.Verdict):
            if place.ledger is not None and message.launch == place.ledger.launch:
                raise _OverError(message)
            return False
        elif isinstance(message, p.Elsewhere):
            if message.gone and self._following is not None:
                place.lost.add(self._following.id)
                place.dead.add(self._following.id)
            return False
        else:
            self._duties.obey(message)
        return True

    def _note_ledger(self, ledger: p.Ledger) -> None:
        place, before = self._place, self._place.ledger
        place.ledger = ledger
        if before is None or ledger.attempt > before.attempt:
            place.lost = set(place.dead)  # the others were only out of our reach
        if not place.has_leases and (before is None or ledger.heirs != before.heirs):
            self._seat.want(Wish(None) if place.me in ledger.heirs else None)

    def _serve_term(self, inherited: Sequence[p.Node] | None) -> None:
        place = self._place
        if place.ledger is None:
            place.ledger = self._duties.found(place.me.id)
        term = self._term = Leadership(place, inherited)
        verdict, leaving = None, True
        try:
            self._admit_callers()
            term.await_survivors()
            status = self._lead(term)
            if status is not None:
                shared = status if status in _SHARED_STATUSES else term.ledger.status
                verdict = None if shared is None else p.Verdict(term.ledger.launch, shared)
                raise self._end(status)
            leaving = False
        except FatalError as error:
            if not isinstance(error, NodeError):
                verdict = p.Verdict(term.ledger.launch, error.status, f"error: {error}")
            raise
        finally:
            self._term = None
            term.close(verdict, leaving)
            self._duties.attach(lambda message: None)


class UnreachableError(UsageError):
    """The store has never answered."""


def _admitted(link: Link) -> bool:
    return bool(link.inbox) and isinstance(link.inbox[0], p.Ledger)
