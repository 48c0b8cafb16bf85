"""What the ranks' inventories have said: who holds which tensors, and their digests."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from safelaunch.journal import SLOTS
from safelaunch.messages import FREE

from ..protocol.summaries import Described, Digested, Listed, Stamp
from .division import Contested, Division
from .listing import HeldBoxes, Table, digested_keys
from .replicas import DIGESTS_KEPT, DigestRun, RankEvidence, SampledCommit


class KnownInventory(NamedTuple):
    """A rank's whole `Inventory`, without its digests."""

    call: int
    serial: int
    holding: HeldBoxes
    tie: int
    joins: bool
    own: dict[str, str]


class Inquiry(NamedTuple):
    """What to gather on one rank."""

    inventory: KnownInventory  # that of the last of its records, if it has any
    records: Sequence[Stamp]  # of one call, oldest first
    current: range  # the serials whose state is the one to be saved
    asked: bool = False  # it has given digests for that state


@dataclass(frozen=True, eq=False)
class _DigestLog:
    """A rank's latest digests, in the order in which they came. Ranks that their node named together share one."""

    runs: tuple[DigestRun, ...] = ()

    def extended(self, table: Table, digested: Digested) -> _DigestLog:
        runs = list(self.runs)
        for number, text in digested.groups.items():
            group = table.groups[number]
            if text:
                runs.append(DigestRun(digested.serial, digested_keys(group, text), text))
            else:  # older digests must not pass for the latest
                keys = set(group.keys)
                runs = [run for run in runs if keys.isdisjoint(run.keys)]
        # Counting for each key is slow, and is needed only where runs seldom have the same keys.
        by_key = len(runs) > 2 * DIGESTS_KEPT * (len(table.groups) + 1)
        kept, serials = [], dict[object, set[int]]()
        for run in sorted(runs, key=lambda run: run.serial)[::-1]:
            later = [serials.setdefault(name, set()) for name in (run.keys if by_key else [run.keys])]
            if any(len(found) < DIGESTS_KEPT and run.serial not in found for found in later):
                kept.append(run)
            for found in later:
                found.add(run.serial)
        return _DigestLog(tuple(reversed(kept)))


_NO_DIGESTS = _DigestLog()


class Evidence:
    def __init__(self) -> None:
        self._inventories: dict[int, list[KnownInventory]] = {}
        self._logs: dict[tuple[int, int], _DigestLog] = {}  # by rank and call
        self._tables: weakref.WeakValueDictionary[bytes, Table] = weakref.WeakValueDictionary()
        self._parsed: weakref.WeakValueDictionary[str, HeldBoxes] = weakref.WeakValueDictionary()
        self._division: Division | None = None
        # Of the ranks' latest inventories.
        self._ties, self._joins, self._places = Counter[int](), 0, Counter[tuple[int, int]]()

    def add(self, described: Described) -> None:
        tables = [
            self._tables.get(text) or self._tables.setdefault(text, Table.parse(text)) for text in described.tables
        ]
        for listed in described.listed:
            self._list(listed, tables[listed.table])
        for digested in described.digested:
            extended: dict[tuple[_DigestLog, Table], _DigestLog] = {}
            for rank in digested.ranks:
                if (inventory := self._find(rank, digested.call, digested.inventory)) is not None:
                    before = self._logs.get((rank, digested.call), _NO_DIGESTS), inventory.holding.table
                    if before not in extended:
                        extended[before] = before[0].extended(before[1], digested)
                    self._logs[rank, digested.call] = extended[before]

    def _list(self, listed: Listed, table: Table) -> None:
        # An heir may hear it from the old leader, and again from the rank's own node.
        known = self._inventories.get(listed.rank, [])
        if known and (listed.call, listed.serial) <= known[-1][:2]:
            return
        if (holding := self._parsed.get(listed.name)) is None:
            holding = self._parsed[listed.name] = HeldBoxes.parse(listed.name, table, listed.boxes)
        new = KnownInventory(listed.call, listed.serial, holding, listed.tie, listed.joins, listed.own)
        self._inventories[listed.rank] = [*known[-SLOTS:], new]
        for inventory, change in ((new, 1), *((old, -1) for old in known[-1:])):
            self._ties[inventory.tie] += change
            self._joins += change * inventory.joins
            self._places[inventory[:2]] += change
            if not self._places[inventory[:2]]:
                del self._places[inventory[:2]]

    def _find(self, rank: int, call: int, serial: int) -> KnownInventory | None:
        for found in reversed(self._inventories.get(rank, ())):
            if found.serial == serial and found.call == call:
                return found
        return None

    def knows(self, world_size: int) -> bool:
        """Whether every rank has sent an inventory."""
        return len(self._inventories) == world_size

    def common_place(self, world_size: int) -> tuple[int, int] | None:
        """The call and the serial of the ranks' latest inventories, if those are all of one commit."""
        return next(iter(self._places)) if len(self._places) == 1 and self.knows(world_size) else None

    def latest(self, rank: int, call: int, serial: float = math.inf) -> KnownInventory | None:
        return next(
            (i for i in reversed(self._inventories.get(rank, ())) if i.call == call and i.serial <= serial), None
        )

    def inventory_of(self, rank: int, record: Stamp) -> KnownInventory | None:
        """The inventory that the record's samples belong to, if it has come and is still kept."""
        return self._find(rank, record.call, record.inventory)

    def lockstep(self, ranks: Collection[int], call: int) -> tuple[str, ...]:
        """The parts of the ranks' own small state that were the same on all at the last commit that all described."""
        known = [self._inventories.get(rank, ()) for rank in ranks]
        for first in reversed(known[0]) if len(known) > 1 else ():
            own = [i.own for found in known for i in found if i.serial == first.serial and i.call == call]
            if first.call == call and len(own) == len(known):
                return tuple(name for name, digest in first.own.items() if all(o.get(name) == digest for o in own))
        return ()

    def tie(self) -> int:
        return max(+self._ties, default=FREE)

    def joins(self) -> bool:
        """Whether any rank uses DDP's `Join`, under which one may wait for the others without making steps."""
        return self._joins > 0

    def division(self, inventories: Iterable[tuple[int, KnownInventory]]) -> Division:
        """Of these ranks. It is the same object for as long as they hold the same."""
        by_rank = {rank: inventory.holding for rank, inventory in inventories}
        if self._division is None or self._division.by_rank != by_rank:
            self._division = Division(by_rank)
        return self._division

    def gather(self, inquiries: Mapping[int, Inquiry]) -> tuple[Division, dict[int, RankEvidence]]:
        """What the ranks hold, and the evidence on each. Ranks of which the same is known get the same object."""
        division = self.division((rank, inquiry.inventory) for rank, inquiry in inquiries.items())
        by_identity: dict[object, RankEvidence] = {}  # a node's ranks share their objects, so this spares most of them
        by_content: dict[object, RankEvidence] = {}
        ranks = {}
        for rank, (inventory, records, current, asked) in inquiries.items():
            held, log = division.contested[rank], self._logs.get((rank, inventory.call), _NO_DIGESTS)
            tables = [(found := self.inventory_of(rank, record)) and found.holding.table for record in records]
            identity = (held, log, inventory.joins, current, asked, *map(id, records), *tables)
            if (evidence := by_identity.get(identity)) is None:
                commits = tuple(_sampled(held, *pair) for pair in zip(records, tables, strict=True) if pair[1])
                runs = tuple(run for run in log.runs if held.has_any(run.keys))
                content = held, inventory.joins, commits, runs, current, asked
                if (evidence := by_content.get(content)) is None:
                    evidence = by_content[content] = RankEvidence(*content)
                by_identity[identity] = evidence
            ranks[rank] = evidence
        return division, ranks


def _sampled(held: Contested, record: Stamp, table: Table | None) -> SampledCommit:
    assert table is not None
    groups = table.groups
    numbers = held.boxes if table is held.table else (n for n, group in enumerate(groups) if held.has_any(group.keys))
    return SampledCommit(record.serial, record.collectives, tuple((groups[n].keys, record.samples[n]) for n in numbers))
