"""How many of the batches that a script has fetched it has not used yet.

The model's inputs show which batch a step used, if they are that batch's tensors, or views or copies of them.
Otherwise the counts do: a script that reads ahead fetches more in an iteration's first step than in its second.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..resume.inputs import is_plain, tensors_in
from .trail import LoaderCall

_SAMPLED, _TENSORS, _COMPARED = 16, 8, 16


def _to_host(sample: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """A copy on the host. From a GPU it is only queued, and comes with the event that tells when it is there."""
    if not sample.is_cuda:
        return sample.to("cpu", copy=True), None
    return sample.contiguous().to("cpu", non_blocking=True), torch.cuda.current_stream(sample.device).record_event()


class Likeness:
    """Enough of a tensor to know it again, after a copy to another device or type."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._storage, self._offset = weakref.ref(tensor.untyped_storage()), tensor.storage_offset()
        self._size = tensor.numel()
        sample = tensor.detach().reshape(-1)[:: max(1, self._size // _SAMPLED)][:_SAMPLED]
        self._sample, self.arrival = _to_host(sample)

    def is_source_of(self, other: Likeness) -> bool:
        # Python gives all who ask the same weak reference to an object, so this holds after the memory has been freed.
        if self._storage is other._storage and 0 <= other._offset - self._offset < self._size:
            return True
        for event in (self.arrival, other.arrival):
            if event is not None and not event.query():
                event.synchronize()
        alike = self._size == other._size and self._sample.is_complex() == other._sample.is_complex()
        return alike and torch.equal(self._sample.to(other._sample.dtype), other._sample)


def likenesses(batch: Any) -> list[Likeness]:
    try:
        return [Likeness(tensor) for tensor in tensors_in(batch)[:_TENSORS] if is_plain(tensor) and tensor.numel()]
    except Exception:  # a batch that we cannot look into is still the script's to use
        return []


@dataclass
class Pace:
    """What earlier steps have shown. It is saved with each commit."""

    reads_ahead: bool | None = None  # None until the second step, unless the first settles it
    first: int = 0  # batches fetched in an iteration's first step
    stride: int = 1  # batches used in a step
    depth: int = 0  # the most that have been unused at a commit
    in_bursts: bool = False  # some steps fetch nothing
    guessed: bool = False  # only the counts speak for `reads_ahead`, or against it


@dataclass(frozen=True)
class StepFetches:
    """The calls since the last commit."""

    held: int  # batches that earlier steps fetched, and that may be unused
    fetched: int
    at_edge: bool  # an iteration began or ended
    ended: bool  # and no other has begun, so the step may have been cut short
    threaded: bool
    may_hold: bool  # the iteration goes on, and was not made for an evaluation
    wrapped: bool  # the batches were asked for by another function than the training loop's own


class Lookahead:
    def __init__(self, pace: Pace | None = None) -> None:
        self.pace = pace or Pace()
        self.in_doubt = False
        self._unused = 0
        self._steps = 0
        self._calls = 0  # of the model, in this step
        self._seen: set[LoaderCall] = set()  # the batches that it got
        self._known_of = 0  # how many had been fetched when it last got one
        self._unmatched: list[tuple[list[Likeness], Sequence[LoaderCall], bool]] = []  # calls with inputs on a GPU
        self._is_outrun = False  # it has since been called after another fetch, perhaps with that batch altered

    def begin_iteration(self) -> None:
        """Forget the model's calls if no step has been made yet: they may have been an evaluation's."""
        self._calls *= self._steps > 0

    def see(self, inputs: Any, batches: Sequence[LoaderCall], is_call: bool = True) -> None:
        self._calls += is_call
        inputs = likenesses(inputs)
        # To compare now would be to wait for the device. At the commit, the gate has done that.
        if self._unmatched or any(given.arrival is not None for given in inputs):
            self._unmatched.append((inputs, tuple(batches), is_call))
        else:
            self._match(inputs, batches, is_call)

    def _match(self, inputs: Sequence[Likeness], batches: Sequence[LoaderCall], is_call: bool) -> None:
        passed = len(self._seen)  # a step may fetch a whole epoch, so only the likely ones are compared
        likely = {*batches[max(0, passed - 1) : passed + _COMPARED], *batches[-_COMPARED:]}
        for given in inputs:
            sources = [batch for batch in likely if any(own.is_source_of(given) for own in batch.note or ())]
            if len(sources) == 1:
                self._seen.update(sources)
                self._known_of, self._is_outrun = len(batches), False
        self._is_outrun |= is_call and len(batches) > self._known_of

    def unused(self, step: StepFetches, batches: Sequence[LoaderCall]) -> int:
        """At a commit: how many of the last `batches` the script has not used yet."""
        unmatched, self._unmatched = self._unmatched, []
        for call in unmatched:
            self._match(*call)
        pace, total, calls = self.pace, len(batches), max(1, self._calls)
        proven = next((number for number, batch in enumerate(reversed(batches)) if batch in self._seen), None)
        if proven and self._is_outrun and not step.threaded:
            proven = None
        self._calls, self._seen, self._known_of, self._is_outrun = 0, set(), 0, False
        if not total:
            return 0
        self._steps += 1
        if step.threaded:  # how far it is ahead depends on chance, so the counts say nothing
            pace.reads_ahead, self.in_doubt = True, proven is None and calls != 1
            unused = max(0, total - calls) if proven is None else proven
        elif pace.reads_ahead is None and self._steps == 1:
            unused = self._in_first_step(step, calls, proven)
        elif pace.reads_ahead is None:
            unused = self._in_second_step(step, calls, proven)
        elif pace.reads_ahead:
            unused = self._while_ahead(step, proven)
        else:
            # A later loop may have a wrapper that the first had not.
            pace.reads_ahead = bool(proven) and total > pace.first
            unused = proven if proven and pace.reads_ahead else 0
            pace.stride = total - unused
        if pace.reads_ahead:
            pace.depth = max(pace.depth, unused)
        self._unused = unused
        return unused

    def _in_first_step(self, step: StepFetches, calls: int, proven: int | None) -> int:
        total = self.pace.first = step.held + step.fetched
        if total == 1 or proven == 0 or (proven is None and not step.may_hold):
            self.pace.reads_ahead = False
            return 0
        self.in_doubt = proven is None and total > calls
        # A loop that fetches for itself is likelier to have skipped a batch, or used several, than to hold one.
        return max(0, total - calls) * step.wrapped if proven is None else proven

    def _in_second_step(self, step: StepFetches, calls: int, proven: int | None) -> int:
        """Decide whether the script reads ahead, from the first two steps. Both steps' batches are in the trail."""
        pace, was_in_doubt, self.in_doubt = self.pace, self.in_doubt, False
        fewer = step.fetched < pace.first
        # In an epoch of two steps, the second uses up what the first read ahead.
        drains = step.ended and not step.fetched and self._unused > 0
        if proven is None:
            pace.reads_ahead = drains or (fewer and self._unused > 0 and step.fetched > 0 and not step.ended)
            pace.guessed = fewer and step.fetched > 0 and (was_in_doubt or (calls > step.fetched and not step.ended))
        else:
            pace.reads_ahead = drains or (fewer and proven > 0)
        if not pace.reads_ahead:
            return 0
        pace.stride, pace.depth = calls if step.ended else step.fetched or calls, self._unused
        pace.in_bursts = not step.fetched and not step.ended
        return max(0, step.held + step.fetched - 2 * pace.stride) if proven is None else proven

    def _while_ahead(self, step: StepFetches, proven: int | None) -> int:
        pace = self.pace
        steady = not step.at_edge and not pace.in_bursts and step.held > 0 and step.fetched > 0
        if proven is not None or (step.ended and not step.fetched):  # a step with no new batch had one in hand
            self.in_doubt = pace.guessed = False
        if proven is not None:
            return proven
        # Steps that fetch unevenly may only be skipping batches, which the first step may have done too.
        self.in_doubt |= steady and step.fetched != pace.stride
        return step.held if steady else min(pace.depth, max(0, step.held + step.fetched - pace.stride))
