"""Before a rescue, the clean ranks digest what another rank may hold too."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

from safelaunch import messages as m

from ..cluster.peers import Peer
from ..leader.rank_state import RankState
from ..protocol.orders import TellSome
from ..protocol.summaries import Moved
from .coverage import Standing, digests_wanted
from .holdings import Holdings
from .rescue import STALL_FACTOR, STALL_SECONDS


def collect_digests(holdings: Holdings, census: Mapping[int, Standing], patience: float) -> dict[int, Standing]:
    """Returns the census as it stands afterwards: a rank that fails or stalls is no longer clean.

    Those that have not answered are given up once they are far behind the others, or none has moved for `patience`.
    """
    ranks, clock = holdings.ranks, holdings.ranks.clock
    began, wanted = clock.now(), digests_wanted(census, holdings.evidence)
    label = f"digests-{holdings.next_file()}" if wanted else ""
    waiting = {rank for rank in wanted if ranks[rank].connected}
    answers: dict[int, m.Written | m.WriteFailed] = {}
    moved_at, behind_at = began, math.inf

    def limit() -> float:
        return min(moved_at + patience, behind_at)

    def hear_node(_: Peer, news: m.Message) -> None:
        nonlocal moved_at
        if isinstance(news, Moved) and label in news.files:
            moved_at = clock.now()

    def hear(state: RankState, message: m.Message) -> None:
        nonlocal moved_at, behind_at
        if isinstance(message, m.Written | m.WriteFailed) and message.file == label:
            answers[state.rank] = message
            waiting.discard(state.rank)
            if isinstance(message, m.Written):
                moved_at = clock.now()
                behind_at = began + max(STALL_SECONDS, STALL_FACTOR * (moved_at - began))

    def look(state: RankState) -> None:
        if not state.connected:
            waiting.discard(state.rank)

    def wait(until: float) -> None:
        clock.until(lambda: clock.hurried or not waiting or limit() != until, until - clock.now())

    asked: dict[tuple[Peer, int, int], list[int]] = defaultdict(list)
    for rank, keys in wanted.items():
        asked[ranks[rank].peer, census[rank].clean[-1], id(keys)].append(rank)
    with ranks.heard.subscribe(hear), ranks.changed.subscribe(look), ranks.group.heard.subscribe(hear_node):
        for (peer, serial, _), some in asked.items():
            peer.send(TellSome(tuple(some), m.Digest("", label, serial, wanted[some[0]])))
        while waiting and not clock.hurried and clock.now() < limit():
            wait(limit())
    standings = {rank: Standing(s.records, s.clean, s.why_not, s.lost, asked=True) for rank, s in census.items()}
    for rank in wanted:
        if not isinstance(answer := answers.get(rank), m.Written):
            silent = "did not answer" if ranks[rank].connected else "was gone"
            why = silent if answer is None else f"could not be read ({answer.reason})"
            standings[rank] = Standing(census[rank].records, range(0), why, ranks[rank].lost)
    return standings
