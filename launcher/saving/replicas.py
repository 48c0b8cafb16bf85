"""The proof that two ranks' tensors are copies. Pure functions of what the ranks have said."""

from __future__ import annotations

import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from safelaunch.messages import Piece

from .division import Contested
from .listing import PieceDigest, parse_digests, parse_samples

DIGESTS_KEPT = 4  # of each piece, since a rank that dies may have missed the latest ones
_LEFT_OUT = math.nan  # a sample that the node did not send, and which equals no other


class DigestRun(NamedTuple):
    """The digests of some pieces of one group at one commit, as `parse_digests` reads them."""

    serial: int
    keys: tuple[str, ...]
    text: str


class SampledCommit(NamedTuple):
    """What one record says of a rank's contested pieces, as `parse_samples` reads it."""

    serial: int
    collectives: str
    groups: tuple[tuple[tuple[str, ...], str], ...]  # the keys of each, and their text


@dataclass(frozen=True)
class Samples:
    """A `SampledCommit`, by key."""

    samples: dict[str, object] = field(default_factory=dict)
    writes: dict[str, int] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)  # of the watched pieces

    @classmethod
    def read(cls, commit: SampledCommit) -> Samples:
        found = cls()
        for keys, text in commit.groups:
            if not text:
                found.samples.update(dict.fromkeys(keys, _LEFT_OUT))
                continue
            for key, (sample, writes, digest) in zip(keys, parse_samples(text), strict=True):
                found.samples[key] = sample
                if writes:
                    found.writes[key] = int(writes)
                if digest:
                    found.digests[key] = digest
        return found


class RankEvidence:
    """All that is known of a rank's contested pieces, up to the commit that is to be saved.

    One of these serves all the ranks of which the same is known.
    """

    def __init__(
        self,
        held: Contested,
        joins: bool,
        records: Sequence[SampledCommit],
        digests: Sequence[DigestRun],
        current: range,
        asked: bool,
    ) -> None:
        """`current` has the serials whose state is the one to be saved. An `asked` rank has given digests for it."""
        self.held, self.joins, self.current, self.asked = held, joins, current, asked
        self.records = {record.serial: record for record in records}
        self.last = max(self.records, default=0)
        self.is_present = bool(records) and self.last in current  # it has a record of the commit to be saved
        self._runs = digests
        self._commits: dict[int, Samples] = {}

    @functools.cached_property
    def _digests(self) -> dict[str, dict[int, PieceDigest]]:
        found: dict[str, dict[int, PieceDigest]] = defaultdict(dict)
        for serial, keys, text in self._runs:
            for key, digest in zip(keys, parse_digests(text), strict=True):
                by_serial = found[key]
                by_serial[serial] = digest
                if len(by_serial) > DIGESTS_KEPT:
                    del by_serial[min(by_serial)]
        return found

    def commit(self, serial: int) -> Samples:
        if serial not in self._commits:
            self._commits[serial] = Samples.read(self.records[serial])
        return self._commits[serial]

    def collectives(self, serial: int) -> dict[str, int]:
        """How many the rank had begun, by process group. Empty if it has no record of that commit."""
        return json.loads(self.records[serial].collectives) if serial in self.records else {}

    def digests(self, key: str) -> dict[int, PieceDigest]:
        return {serial: found for serial, found in self._digests.get(key, {}).items() if serial < self.current.stop}

    def present(self) -> Samples | None:
        """None if the rank has no record of the commit that is to be saved."""
        return self.commit(self.last) if self.is_present else None

    def present_digest(self, key: str) -> str | None:
        taken = (found.value for serial, found in self._digests.get(key, {}).items() if serial in self.current)
        return next(taken, None) or (commit.digests.get(key) if (commit := self.present()) else None)


class Comparison:
    """Of a rank that can write its state with another, which may be live, dirty, dead or lost."""

    def __init__(self, holder: RankEvidence, other: RankEvidence) -> None:
        self._holder, self._other = holder, other
        serial = max(holder.records.keys() & other.records.keys(), default=None)
        self._commits = None if serial is None else (holder.commit(serial), other.commit(serial))
        self._serial = serial or 0
        self._intact: dict[str, bool] = {}

    def exactly(self, piece: Piece) -> bool | None:
        """Whether the two are equal at the commit to be saved. None if one of them was not read in full then."""
        ours, theirs = self._holder.present(), self._other.present()
        if ours and theirs and ours.samples[piece.key] != theirs.samples[piece.key]:
            return False
        if ours and theirs and piece.sampled == piece.nbytes:
            return True
        first, second = self._holder.present_digest(piece.key), self._other.present_digest(piece.key)
        return first == second if first and second else None

    def matched(self, key: str) -> tuple[int, PieceDigest, PieceDigest] | None:
        """The last commit at which both were digested, and the digests, if those were equal."""
        ours, theirs = self._holder.digests(key), self._other.digests(key)
        serial = max(ours.keys() & theirs.keys(), default=None)
        if serial is None or ours[serial].value != theirs[serial].value:
            return None
        return serial, ours[serial], theirs[serial]

    def alike(self, piece: Piece) -> bool:
        """Whether the latest digests and samples agree, which is needed for a proof, and is not one."""
        if (equal := self.exactly(piece)) is not None:
            return equal
        key = piece.key
        if self._commits is not None:
            ours, theirs = self._commits
            if ours.samples.get(key) != theirs.samples.get(key):
                return False
            if key in ours.digests and key in theirs.digests:
                return ours.digests[key] == theirs.digests[key]
        return self.matched(key) is not None

    def have_parted(self) -> bool:
        """Whether a tensor that torch keeps equal on the two, or that was seen to change alike, differs now."""
        ours, theirs = self._holder.held.replicated, self._other.held.replicated

        def were_replicas(key: str) -> bool:
            first, second = self._holder.digests(key), self._other.digests(key)
            seen = (found.changed and found == second.get(serial) for serial, found in first.items())
            return (key in ours and ours[key] == theirs.get(key)) or any(seen)

        shared = (piece for key, piece in self._other.held.pieces.items() if self._holder.held.pieces.get(key) == piece)
        return any(were_replicas(piece.key) and not self.alike(piece) for piece in shared)

    def proves(self, piece: Piece, parted: Callable[[], bool] = lambda: False) -> bool:
        """`parted` tells whether other ranks' tensors that once matched this one now differ among themselves."""
        if (equal := self.exactly(piece)) is not None:
            return equal
        if not self.alike(piece) or (match := self.matched(piece.key)) is None:
            return False
        if self._other.asked:
            return self._constructed(piece) and self._written_alike(piece, *match)
        if self._unchanged(piece, *match):
            return True
        if parted():
            return False
        if self._constructed(piece):
            return True
        beside = self._other.held.families.get(piece.family, [])
        ours, theirs = self._holder.held.pieces, self._other.held.pieces
        if beside and not piece.shape:  # a step count moves on every rank, whatever its tensors do
            return all(key in theirs and ours.get(key) == theirs[key] and self.proves(theirs[key]) for key in beside)
        seen = any((both := self.matched(key)) and both[2].changed for key in beside or [piece.key])
        return seen and self._written_alike(piece, *match)

    def _constructed(self, piece: Piece) -> bool:
        """One tensor that differs, as after a step under `no_sync`, shows that its group keeps none of them equal."""
        ours, theirs = self._holder.held.replicated, self._other.held.replicated
        if (name := theirs.get(piece.key)) is None or ours.get(piece.key) != name:
            return False
        if name not in self._intact:
            shared = (
                found for key, found in self._other.held.pieces.items() if self._holder.held.pieces.get(key) == found
            )
            self._intact[name] = all(self.alike(found) for found in shared if theirs.get(found.key) == name)
        return self._intact[name]

    def _written_alike(self, piece: Piece, serial: int, ours: PieceDigest, theirs: PieceDigest) -> bool:
        """False if one of them is known to have had more writes than the other since they matched."""
        if self._commits is None or self._serial < serial or not piece.counted:
            return True
        first, second = (commit.writes.get(piece.key, 0) for commit in self._commits)
        return first - ours.writes == second - theirs.writes

    def _unchanged(self, piece: Piece, serial: int, ours: PieceDigest, theirs: PieceDigest) -> bool:
        key = piece.key
        if not piece.counted or self._holder.present_digest(key) not in (None, ours.value):
            return False
        if self._holder.present_digest(key) is None and not _unwritten(self._holder, key, serial, ours):
            return False
        if key in self._other.held.broadcast:  # DDP rewrites it on all ranks, and an edit would be one write more
            return self._written_alike(piece, serial, ours, theirs)
        return _unwritten(self._other, key, serial, theirs)


def _unwritten(rank: RankEvidence, key: str, serial: int, then: PieceDigest) -> bool:
    """Of a rank whose records went with its node, the digest that a tensor's first write brings on must tell."""
    if not rank.records:
        return all((found.value, found.writes) == (then.value, then.writes) for found in rank.digests(key).values())
    return rank.last >= serial and rank.commit(rank.last).writes.get(key) == then.writes
