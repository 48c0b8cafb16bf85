"""Writes small training scripts that combine ordinary idioms at random. `tests/generated.py` runs them."""

from . import fits, hugging_face, loops
from .script import Draft, Script

LIGHTNING_SHARE = 0.25


def generate(seed: int, hf: bool = False) -> Script:
    draft = Draft(seed)
    (hugging_face if hf else fits if draft.chance(LIGHTNING_SHARE) else loops).write(draft)
    return draft.finish()
