"""Finds a NaN or an infinity in the large state: in a commit's samples for next to nothing, or anywhere."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

from safelaunch.messages import Piece
from safelaunch.tensors import is_finite

from ..torch_adapter import local_part
from .large import LargeState

# For each type: the bytes of one real number, and how many bits below its sign are all set if it is not finite.
_FORMATS = {
    "float16": (2, 5),
    "bfloat16": (2, 8),
    "float32": (4, 8),
    "float64": (8, 11),
    "complex32": (2, 5),
    "complex64": (4, 8),
    "complex128": (8, 11),
    "float8_e5m2": (1, 5),
    "float8_e4m3fn": (1, 7),
}


class SampleCheck:
    """Reads all samples as one integer. Adding 1 to an exponent carries into the sign only if all its bits are set."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._keys = [piece.key for piece in pieces]
        self._ends = list(itertools.accumulate(piece.sampled for piece in pieces))
        ones, signs = bytearray(), bytearray()
        for piece in pieces:
            width, bits = _FORMATS.get(piece.dtype, (1, 0)) if piece.finite else (1, 0)
            sign = 1 << (8 * width - 1) if bits else 0
            ones += (sign >> bits).to_bytes(width, "little") * (piece.sampled // width)
            signs += sign.to_bytes(width, "little") * (piece.sampled // width)
        self._ones, self._signs = int.from_bytes(ones, "little"), int.from_bytes(signs, "little")
        self._exponents = self._signs - self._ones

    def find(self, samples: bytes) -> str | None:
        """The key of the first piece whose sample is not finite."""
        carries = ((int.from_bytes(samples, "little") & self._exponents) + self._ones) & self._signs
        if not carries:
            return None
        return self._keys[bisect.bisect_right(self._ends, ((carries & -carries).bit_length() - 1) // 8)]


def find_anywhere(large: LargeState) -> str | None:
    """The key of the first piece that must be finite and is not. It reads every element."""
    tensors = large.tensors()
    checked = (piece.key for piece in large.pieces if piece.finite)
    return next((key for key in checked if not is_finite(local_part(tensors[key]).detach())), None)
