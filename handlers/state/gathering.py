"""Gathers the same stretches of a device's memory at every commit, with one call of torch however many they are."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..control.remarks import remark
from ..torch_adapter import tensor_over

PLAIN_READS = 2  # some tensors move at every step, and a table of their addresses would never pay
_MOST_WORDS = 1 << 20  # each takes 8 bytes of the device's memory in the table
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Gatherer:
    """`torch.cat` looks at each view on the host. This takes from one tensor that spans them all, by a table.

    The caller keeps the views' memory where it is. The gaps between them are never read.
    """

    def __init__(self, views: Sequence[torch.Tensor]) -> None:
        self._views, self._reads = list(views), 0
        self._table: tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor] | None = None

    def __call__(self) -> torch.Tensor:
        """The views' bytes, end to end, in device memory that the next call may use again."""
        self._reads += 1
        if self._reads == PLAIN_READS + 1:
            self._try_table()
        if self._table is None:
            return torch.cat(self._views)
        span, places, words, result = self._table
        torch.take(span, places, out=words)
        return result

    def _try_table(self) -> None:
        stretches = [(view.data_ptr(), len(view)) for view in self._views if len(view)]
        width = math.gcd(8, *(number for stretch in stretches for number in stretch))
        if len(stretches) < 2 or sum(length for _, length in stretches) > width * _MOST_WORDS:
            return
        low, high = min(stretches)[0], max(map(sum, stretches))
        places = [n for at, length in stretches for n in range((at - low) // width, (at - low + length) // width)]
        device = self._views[0].device
        try:
            with torch.inference_mode(False):
                span = tensor_over(low, high - low, _WORDS[width], device)
                words = torch.empty(len(places), dtype=_WORDS[width], device=device)
                self._table = span, torch.tensor(places, device=device), words, words.view(torch.uint8)
            if not torch.equal(self(), torch.cat(self._views)):
                raise RuntimeError("it gave other bytes")
        except (RuntimeError, AttributeError, TypeError) as error:
            self._table = None
            remark(f"commits take longer, since a read by address failed: {str(error).splitlines()[0]}")
