"""Seeds derived from other seeds."""

from __future__ import annotations

import xxhash


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is the same for the same parts, on any machine."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode()) >> 1
