"""Seeds the global generators, now or when their library is imported."""

from __future__ import annotations

import random

from safelaunch.seeds import derive_seed

from .importhooks import when_imported


def seed_generators(seed: int) -> None:
    # Python's and NumPy's generators are the same algorithm, and would give the same numbers from one seed.
    numpy_seed = derive_seed(seed, "numpy")
    random.seed(derive_seed(seed, "python"))
    when_imported("numpy.random", lambda module: module.seed(divmod(numpy_seed, 1 << 32)))
    when_imported("torch", lambda torch: torch.manual_seed(seed))
