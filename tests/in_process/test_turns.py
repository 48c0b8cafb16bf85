"""Which checkpoints a job has abandoned, when it stops going back, and how a NaN is seen in the samples."""

import random
from pathlib import Path

import pytest
import torch

from safelaunch.checkpoint import Folder
from safelaunch.handlers import Rewind
from safelaunch.handlers.state.finiteness import SampleCheck
from safelaunch.launcher.leader import turning
from safelaunch.launcher.protocol.turns import Turn
from safelaunch.launcher.storage.history import Beginning, Past
from safelaunch.messages import Piece, Setback


@pytest.mark.parametrize("records_every_attempt", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_exactly_the_ancestors_of_the_newest_checkpoint_are_not_abandoned(seed, records_every_attempt):
    chance, parents, beginnings, head = random.Random(seed), {}, {}, None
    for attempt in range(12):
        turn, first = None, 1
        if (kind := chance.choice(["on", "on", "back", "fork"])) == "fork":
            head, first = Folder.new(Path(), 0, attempt, 1), 2
            parents[head] = None
        elif kind == "back":
            head = chance.choice([None, *parents])
        if kind != "on":
            turn = Turn("flag", attempt, head and head.name, 0, 0, 0, forked=kind == "fork")
        if turn or records_every_attempt:
            beginnings[attempt] = Beginning("launch", head and head.name, turn=turn)
        for sequence in range(first, first + chance.randrange(3)):
            saved = Folder.new(Path(), 0, attempt, sequence)
            parents[saved], head = head, saved
        ancestors, at, past = set(), head, Past(beginnings)
        while at is not None:
            ancestors.add(at)
            at = parents[at]
        assert {folder for folder in parents if past.passed_over_by(folder) is None} == ancestors
        assert all(past.turn_of(folder) is not None for folder in parents.keys() - ancestors)
        assert head is None or {folder for folder in parents if folder in past.line_to(head.name)} == ancestors


@pytest.mark.parametrize(
    ("reasons", "allowed", "step", "begins_again"),
    [
        ([], 900, 1000, True),
        (["periodic"], 900, 1010, True),
        (["periodic"] * 3, 40, 100, True),
        (["periodic"] * 3, 999_000, 1_000_000, False),
        (["failure"], 999_000, 1_000_000, False),
    ],
)
def test_a_short_rewind_never_throws_a_long_run_away(reasons, allowed, step, begins_again):
    assert turning.may_begin_again(reasons, allowed, step, keep=3) == begins_again


def test_only_turns_that_get_no_further_count_against_the_job():
    turned_at = ()
    for step in range(100):
        turned_at = turning.remember(turned_at, step)
        assert turning.why_give_up(turned_at, changes_nothing=True) is None
    for step in range(98, 98 - turning.MOST_TURNS, -1):
        assert turning.why_give_up(turned_at, changes_nothing=False) is None
        turned_at = turning.remember(turned_at, step)
    assert "has not got past step 100" in turning.why_give_up(turned_at, changes_nothing=False)


def test_only_the_skips_on_the_way_here_count():
    early, old_head, later = (Folder.new(Path(), *place).name for place in ((4, 0, 1), (16, 0, 4), (8, 1, 1)))
    skip = Turn("flag", 1, early, 4, 16, 0, skip=5)
    assert turning.skipped_at([skip], early, 0) == 5
    assert turning.skipped_at([skip, Turn("rewind", 2, later, 8, 9, 0, skip=1)], early, 0) == 5
    assert turning.skipped_at([skip, Turn("flag", 2, old_head, 16, 4, 0)], early, 0) == 0


def test_no_rank_is_blamed_for_what_all_show():
    mixed, own = Setback("nonfinite"), Setback("nonfinite", began_here=True)
    assert turning.suspects({0: mixed, 1: own, 2: mixed}, 3) == [1]
    assert turning.suspects({2: mixed}, 3) == [2]
    assert turning.suspects({0: mixed, 1: mixed}, 2) == turning.suspects({0: own, 1: own}, 2) == []


@pytest.mark.parametrize("arguments", [{"steps": -1}, {"steps": 1.5}, {"skip_batches": "3"}])
def test_a_rewind_takes_only_counts(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        Rewind(**arguments)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "complex64", "float8_e5m2"])
def test_the_samples_show_what_torch_calls_not_finite(name):
    dtype, generator = getattr(torch, name), torch.Generator().manual_seed(0)
    kinds = [("counts", "int64", False), ("mask", name, False), ("a", name, True), ("b", name, True)]
    check = SampleCheck([Piece(key, kind, (), (), (), 16, 16, finite) for key, kind, finite in kinds])
    found = set()
    for _ in range(2000):  # bytes that are often all ones, so that exponents often are
        samples = torch.tensor([127, 255, 255, 124, 240, 3, 64, 0], dtype=torch.uint8)
        samples = samples[torch.randint(8, (64,), generator=generator)] * (torch.rand(64, generator=generator) < 0.4)
        values = samples.view(dtype).to(torch.complex128).view(4, -1)
        wanted = next((key for key, row in zip("ab", values[2:], strict=True) if not row.isfinite().all()), None)
        assert check.find(samples.numpy().tobytes()) == wanted
        found.add(wanted)
    assert {"a", "b"} <= found
