"""Reads torch's flight recorders, gloo's and NCCL's, for the collectives that are in flight."""

from __future__ import annotations

import contextlib
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from safelaunch.messages import Collective

from ..control import groups_adapter
from ..startup.importhooks import when_imported

_Entry = dict[str, Any]
_Dump = Callable[[bool, bool, bool], bytes]  # with the entries, with their stacks, without those that have ended


@dataclass(frozen=True)
class CollectiveCounts:
    total: int  # of those begun and those ended
    pending: bool  # whether any seems to be in flight
    # NCCL numbers transfers apart from collectives, and its status has the last number of either kind. So one may be
    # in flight though the numbers are equal, and end without changing them.
    doubtful: bool


class Recorders:
    def __init__(self) -> None:
        self._gloo: _Dump | None = None
        self._nccl: _Dump | None = None
        when_imported("torch", self._find)  # once torch is whole, since the pulse must not meet it half imported

    def _find(self, torch: Any) -> None:
        c10d = getattr(torch._C, "_distributed_c10d", None)
        self._gloo, self._nccl = getattr(c10d, "_dump_fr_trace", None), getattr(c10d, "_dump_nccl_trace", None)

    def counts(self) -> CollectiveCounts:
        gloo, nccl = (_numbers(_read(dump, entries=False)).values() for dump in (self._gloo, self._nccl))
        total = sum(begun + ended for begun, ended in (*gloo, *nccl))
        pending = any(begun > ended for begun, ended in gloo) or any(begun != ended for begun, ended in nccl)
        return CollectiveCounts(total, pending, doubtful=bool(nccl) and groups_adapter.has_transferred())

    def oldest_pending(self, nccl_is_timed: bool = True) -> Collective | None:
        found = [(entry, _describe(entry)) for entry in _unretired(_read(self._gloo))]
        with contextlib.suppress(RuntimeError):  # CUDA refuses to query an event that was recorded in a capture
            if _unretired(_read(self._nccl)):
                for entry, call in _pending_in_nccl(_read(self._nccl, ended=True)):
                    found.append((entry, call if nccl_is_timed else replace(call, timeout=math.inf)))
        return min(found, key=lambda pair: pair[0]["time_created_ns"])[1] if found else None


def _read(dump: _Dump | None, entries: bool = True, ended: bool = False) -> dict[str, Any]:
    return pickle.loads(dump(entries, False, not ended)) if dump is not None else {}


def _unretired(trace: dict[str, Any]) -> list[_Entry]:
    return [entry for entry in trace.get("entries", ()) if not entry["retired"]]


def _numbers(trace: dict[str, Any]) -> dict[int, tuple[int, int]]:
    """For each group, the numbers of the last work that was queued and of the last that ended."""
    return {
        int(group): (max(0, int(status["last_enqueued_collective"])), max(0, int(status["last_completed_collective"])))
        for group, status in trace.get("pg_status", {}).items()
    }


def _describe(entry: _Entry) -> Collective:
    name, number = entry["profiling_name"].rpartition(":")[2], 0 if entry["is_p2p"] else entry["collective_seq_id"]
    sizes = str(entry["input_sizes"]) if name == "all_reduce" else ""  # other collectives may be uneven
    return Collective(name, entry["process_group"][0], number, sizes, entry["timeout_ms"] / 1000)


def _pending_in_nccl(trace: dict[str, Any]) -> Iterator[tuple[_Entry, Collective]]:
    """Not every entry is ever retired.

    Each member of a coalesced batch has an entry that never is. One more, with the same numbers and no tensors, closes
    the batch and stands for all of it. What is captured into a CUDA graph leaves such members, and nothing closes them.
    """
    numbers = _numbers(trace)
    calls: dict[tuple[int, int, int], list[_Entry]] = {}
    for entry in trace.get("entries", ()):
        calls.setdefault((entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"]), []).append(entry)
    overtaken = set()  # collectives and batches share their group's communicator, and so end in order
    for (group, collective, transfer), entries in reversed(calls.items()):
        last, (begun, ended) = entries[-1], numbers.get(group, (0, 0))
        if last["retired"] or last["state"] == "completed":
            if not last["is_p2p"]:
                overtaken.add(group)
        elif last["profiling_name"].endswith("coalesced") and not last["input_sizes"]:
            yield last, _describe_batch(last, entries[:-1])
        elif len(entries) > 1:
            continue
        elif last["is_p2p"]:
            if transfer == begun or not groups_adapter.has_captured_transfer():
                yield last, _describe(last)
        elif group not in overtaken and (collective == begun or begun != ended):
            yield last, _describe(last)


def _describe_batch(closing: _Entry, members: Sequence[_Entry]) -> Collective:
    if members and not members[-1]["is_p2p"]:
        return _describe(members[0] if closing["profiling_name"].endswith(":coalesced") else closing)
    # Its number is that of the collective before it, which other ranks may still be in.
    return Collective("batch_isend_irecv", closing["process_group"][0], 0, "", closing["timeout_ms"] / 1000)
