"""Random layouts, steps and casualties: what is chosen is whole, from one step, and the newest such."""

import itertools
import random

from safelaunch.journal import SLOTS, Record
from safelaunch.launcher.node.inventories import NodeInventories
from safelaunch.launcher.saving.copies import Copies
from safelaunch.launcher.saving.coverage import Plan, Standing, choose, share_out
from safelaunch.launcher.saving.evidence import Evidence
from safelaunch.messages import Inventory, Piece

LENGTH = 11


def random_layout(chooser, world_size):
    """For each rank and key: the elements that it holds, and which of the tensor's variants they belong to."""
    held = {rank: {} for rank in range(world_size)}
    for key in "abc"[: chooser.randint(1, 3)]:
        kind, groups = chooser.choice(["replicated", "sharded", "own", "some"]), chooser.randint(1, world_size)
        size = -(-LENGTH // groups)
        for rank in held:
            group = rank % groups
            if kind == "sharded":
                held[rank][key] = range(min(LENGTH, group * size), min(LENGTH, (group + 1) * size)), 0
            elif kind != "some" or group == 0:
                held[rank][key] = range(LENGTH), group if kind == "own" else 0
    return held


def content(key, elements, variant, step):
    return f"{key}{elements.start:02}{variant}{step:03}"


def random_census(chooser, held, evidence):
    census, newest, node = {}, chooser.randint(2, 9), NodeInventories()
    for rank, mine in held.items():
        pieces = tuple(Piece(k, "uint8", (LENGTH,), (e.start,), (len(e),), len(e), 7) for k, (e, _) in mine.items())
        inventory = Inventory(0, 1, pieces, {key: content(key, *what, 1) for key, what in mine.items()})
        evidence.add(node.describe([node.add(rank, inventory)]))
        at = max(1, newest - chooser.choice([0, 0, 0, 1, 1, 2]))
        records = tuple(
            Record(
                0, n, n, 1, 0.0, b"", b"", b"", b"[]", b"", "".join(content(k, *v, n) for k, v in mine.items()).encode()
            )
            for n in range(max(1, at - SLOTS + 1), at + 1)
        )
        stamps = node.sum_up({rank: records}).stamped[0].stamps
        census[rank] = Standing(stamps, range(at, at + 1) if chooser.random() < 0.75 else range(0), "was dirty or dead")
    return census


def elements_of(held, ranks):
    return {(key, variant, n) for rank in ranks for key, (elements, variant) in held[rank].items() for n in elements}


def all_copies(plan):
    """The plan's sets of copies, and one for each piece of its disjoint groups."""
    disjoint = [
        Copies(piece, (rank,), True)
        for rank, holding in plan.division.by_rank.items()
        for number in plan.division.disjoint(rank)
        for piece in holding.table.groups[number].pieces(holding.boxes[number])
    ]
    return [*disjoint, *plan.copies]


def test_the_choice_is_whole_from_one_step_and_the_newest():
    outcomes = set()
    for seed in range(1500):
        chooser, evidence = random.Random(seed), Evidence()
        held = random_layout(chooser, chooser.randint(1, 6))
        census, everything = random_census(chooser, held, evidence), elements_of(held, held)
        clean_at = {step: [rank for rank in census if step in census[rank].clean] for step in range(1, 10)}
        whole = [step for step, ranks in clean_at.items() if ranks and elements_of(held, ranks) == everything]

        plan = choose(census, evidence)
        outcomes.add((isinstance(plan, Plan), isinstance(plan, Plan) and bool(plan.donors)))
        assert (plan.step if isinstance(plan, Plan) else None) == max(whole, default=None), seed
        if isinstance(plan, Plan):
            shares = share_out(
                [copies for copies in all_copies(plan) if copies.piece.nbytes], dict.fromkeys(plan.writers, 0)
            )
            assert set(shares) <= set(clean_at[plan.step]), seed
            written = [
                (c.piece.key, held[rank][c.piece.key][1], n)
                for rank, share in shares.items()
                for c in share
                for n in held[rank][c.piece.key][0]
            ]
            assert sorted(written) == sorted(everything), seed  # each element once
            for copies in all_copies(plan):
                variants = {found[copies.piece.key][1] for found in held.values() if copies.piece.key in found}
                assert copies.common == (len(variants) == 1), seed
                assert all(
                    held[a][copies.piece.key] == held[b][copies.piece.key] for a, b in itertools.pairwise(copies.ranks)
                ), seed
            behind = {rank for rank in census if census[rank].records[-1].step < plan.step}
            assert (set(plan.donors), bool(plan.caveats)) == (behind, bool(behind)), seed
    assert outcomes == {(False, False), (True, False), (True, True)}
