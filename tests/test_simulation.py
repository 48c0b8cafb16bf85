"""Seeded histories of crashes, partitions, pauses, signals and an absent store."""

import os

import pytest
from simulation import Agent, World

from safelaunch.launcher.cluster.settings import Settings

SEEDS = int(os.environ.get("SIMULATION_SEEDS", 30))
LIMIT = 2000  # simulated seconds; the faults are over after 90


def strike(world):
    random, living = world.random, [agent for agent in world.agents if agent.alive]
    kind = random.choice(["crash", "vanish", "cut", "cut", "pause", "signal", "store", "amnesia", "newcomer"])
    leaders = [agent for agent in living if world.entry and world.entry[1] is agent]
    victim = random.choice(leaders if leaders and random.random() < 0.5 else living or [None])
    if kind == "store":
        world.store_down_until = world.now + random.uniform(1, 40)
    elif kind == "amnesia":
        world.entry = None
    elif kind in ("cut", "pause") and victim:
        victim.interrupt(random.uniform(1, 40), paused=kind == "pause")
    elif kind == "signal" and victim:
        victim.post(lambda: victim.signals.append(15))
    elif kind in ("crash", "vanish") and victim:
        victim.crash(silently=kind == "vanish")
    if kind in ("crash", "vanish", "signal", "newcomer"):
        world.after(random.uniform(0, 10), lambda: Agent(world))


def play(seed, directory, least, most, faults):
    world = World(seed, directory, Settings(least, most, join_seconds=120))
    for _ in range(most):
        world.after(world.random.uniform(0, 2), lambda: Agent(world))
    for _ in range(faults):
        world.after(
            world.random.choice([world.random.uniform(2, 40), 20]) + world.random.uniform(0, 10), lambda: strike(world)
        )
    world.run(LIMIT)
    waiting = [agent.node.host for agent in world.agents if agent.alive]
    for agent in world.agents:
        agent.crash(False)
    return world, waiting


@pytest.mark.parametrize(("least", "most"), [(1, 3), (3, 3), (2, 7)])
def test_one_checkpoint_for_each_attempt_and_nobody_waits_for_ever(tmp_path, monkeypatch, least, most):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    stale = finished = 0
    for seed in range(SEEDS):
        (directory := tmp_path / str(seed)).mkdir()
        world, waiting = play(seed, directory, least, most, faults=seed % 8)
        assert not waiting and not world.problems, (seed, waiting, world.problems)
        assert all(len(choices) == 1 for choices in world.choices.values()), seed
        # A commit is stale if a later attempt had begun when it was made.
        late = {name for name, (attempt, newest) in world.commits.items() if newest > attempt}
        assert not late & {checkpoint for choices in world.choices.values() for checkpoint, _ in choices}, seed
        statuses = {agent.status for agent in world.agents}
        assert statuses <= {0, 75, 143, None} and (seed % 8 or statuses == {0}), (seed, statuses)
        stale, finished = stale + len(late), finished + (0 in statuses)
    assert finished == SEEDS and (stale or least == most)
