"""One rank's tensor stands in for another's only on proof, and a step number must be one iteration on all ranks."""

import copy
import gc
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
from support.in_process_job import InProcessJob
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safelaunch import messages as m
from safelaunch.handlers.control import copier
from safelaunch.handlers.state import inventory
from safelaunch.launcher.saving.coverage import Plan, Standing, digests_wanted
from safelaunch.launcher.saving.evidence import Inquiry
from safelaunch.launcher.saving.replicas import Comparison

LARGE = inventory.WATCHED_BYTES  # elements, so that no commit digests it unasked


def run(tmp_path, make, update, steps=7, ranks=2):
    """`update` changes one rank's objects in a step. All ranks commit once all have updated."""
    job, objects = InProcessJob(tmp_path, world_size=ranks), [make() for _ in range(ranks)]
    guards = [job.protect(**found) for found in objects]
    for step in range(1, steps + 1):
        for rank, found in enumerate(objects):
            update(rank, step, **found)
        for guard in guards:
            guard.commit()
    return job, objects


def survives(job, rank=1, lost=False):
    """Whether the last step can be saved without this rank."""
    records = () if lost else job.ranks[rank].stamps()
    job.ranks[rank].standing = lambda: Standing(records, range(0), "was gone", lost)
    return isinstance(job.plan(), Plan)


def table(size=LARGE):
    return lambda: {"state": {"table": torch.zeros(size)}}


def each_edits(rank, step, state):
    state["table"][2 * step + rank] += step > 4


def one_edits(rank, step, state):
    if (rank, step) == (1, 6):
        state["table"][0] = 1


def one_replaces(rank, step, state):
    if (rank, step) == (1, 6):
        state["table"] = state["table"].index_fill(0, torch.tensor(0), 1)


def one_swaps_memory(rank, step, state):
    if (rank, step) == (1, 6):
        state["table"].data = state["table"].index_fill(0, torch.tensor(0), 1)


def each_edits_uncounted(rank, step, state):
    state["table"].data[2 * step + rank] += step > 4


def one_edits_uncounted(rank, step, state):
    state["table"].data[0] += (rank, step) == (1, 6)


def one_edits_what_all_change(rank, step, state):
    state["table"] += 1
    one_edits(rank, step, state)


@pytest.mark.parametrize(
    ("update", "size"),
    [
        *((update, LARGE) for update in (each_edits, one_edits, one_replaces, one_swaps_memory)),
        (each_edits_uncounted, LARGE),
        (one_edits_what_all_change, LARGE),
        (one_edits_uncounted, 20_000),
    ],
)
def test_a_table_that_differs_outside_the_samples_is_each_ranks_own(tmp_path, update, size):
    job, before = run(tmp_path, table(size), update)
    resumed = InProcessJob(tmp_path, job.save(), world_size=2)
    for found in before:
        resumed.protect(**(after := table(size)()))
        assert torch.equal(after["state"]["table"], found["state"]["table"])
    # A new run, since the save has digested both ranks, and a dead one gives no digest.
    assert not survives(run(tmp_path, table(size), update)[0])


def test_a_dead_rank_has_no_copy_among_ranks_that_have_parted(tmp_path):
    def update(rank, step, state):
        state["table"] += 1
        one_edits_uncounted(rank, step, state)

    assert not survives(run(tmp_path, table(), update, ranks=3)[0], rank=2)


def proves(job, key, asked=False):
    """Whether rank 0's tensor stands in for rank 1's at step 7, with no new digests."""
    inquiries = {r.rank: Inquiry(job.evidence.latest(r.rank, 0), r.stamps(), range(7, 8), asked) for r in job.ranks}
    holder, other = job.evidence.gather(inquiries)[1].values()
    return Comparison(holder, other).proves(other.held.pieces[key])


def test_older_digests_do_not_stand_in_for_one_that_a_live_rank_was_asked_for(tmp_path):
    job, _ = run(tmp_path, table(), lambda rank, step, state: state["table"].add_(1))
    assert proves(job, "state.table") and not proves(job, "state.table", asked=True)


@pytest.mark.parametrize("update", [each_edits, one_edits, one_replaces, each_edits_uncounted])
def test_nor_is_it_taken_for_a_rank_that_went_with_its_node(tmp_path, update):
    assert not survives(run(tmp_path, table(), update)[0], lost=True)


@pytest.mark.parametrize("lost", [False, True])
@pytest.mark.parametrize("first_change", [1, 5, 99])
def test_a_table_that_never_changed_or_changed_alike_is_a_copy(tmp_path, first_change, lost):
    def update(rank, step, state):
        if step >= first_change:
            state["table"] += 1

    assert survives(run(tmp_path, table(), update)[0], lost=lost)


def with_adam(wrap=lambda model: model):
    def make():
        torch.manual_seed(0)
        model = nn.Linear(20, 20)
        return {"model": wrap(model), "optimizer": torch.optim.Adam(model.parameters()), "ema": copy.deepcopy(model)}

    return make


def step_alike(rank, step, model, optimizer, ema, scale=1.0):
    (scale * model(torch.full((20,), float(step))).square().sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
    for average, parameter in zip(ema.parameters(), model.parameters(), strict=True):
        average.data.lerp_(parameter.data, 0.1)


@pytest.mark.parametrize("steps", [1, 2, 3, 7])
def test_replicas_kept_by_hand_lose_no_step(tmp_path, steps):
    assert survives(run(tmp_path, with_adam(), step_alike, steps)[0])


def test_step_counts_that_differ_beside_equal_tensors_are_kept_apart(tmp_path):
    def update(rank, step, **objects):
        step_alike(rank, step, **objects)
        objects["optimizer"].state[objects["model"].bias]["step"] += (rank, step) == (1, 7)

    job, _ = run(tmp_path, with_adam(), update)
    assert [c.piece.key for c in job.plan().copies if not c.common] == ["optimizer.state.1.step"] * 2
    assert not survives(job)


def step_without_gradient(rank, step, **objects):
    step_alike(rank, step, **objects, scale=0.0)


def test_moments_that_are_all_zero_prove_nothing(tmp_path):
    assert not survives(run(tmp_path, with_adam(), step_without_gradient)[0])


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def ignoring_bias(model):
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["bias", ".bias"])
    return DistributedDataParallel(model)


def unfrozen_later(model):
    model.bias.requires_grad_(False)
    wrapper = DistributedDataParallel(model)
    model.bias.requires_grad_(True)
    return wrapper


@pytest.mark.parametrize("wrap", [DistributedDataParallel, ignoring_bias, unfrozen_later])
def test_only_what_ddp_reduces_is_a_copy_by_construction(tmp_path, process_group, wrap):
    job, _ = run(tmp_path, with_adam(wrap), step_without_gradient)
    assert survives(job) == (wrap is DistributedDataParallel)


@pytest.mark.parametrize("parts", [False, True])
def test_one_tensor_that_differs_voids_what_ddp_proves_of_the_others(tmp_path, process_group, parts):
    def update(rank, step, **objects):
        step_without_gradient(rank, step, **objects)
        objects["model"].module.bias.data += parts and (rank, step) == (1, 6)

    job, _ = run(tmp_path, with_adam(DistributedDataParallel), update)
    assert proves(job, "optimizer.state.0.exp_avg") != parts


def test_a_wrapper_that_the_script_has_dropped_is_freed(tmp_path, process_group):
    wrapper = DistributedDataParallel(model := nn.Linear(2, 2))
    guard = InProcessJob(tmp_path, world_size=2).protect(model=model)
    guard.commit()
    wrapper = weakref.ref(wrapper)
    gc.collect()
    assert wrapper() is None


def test_what_no_other_rank_could_hold_is_not_digested(tmp_path):
    def update(rank, step, state):
        state["own"] += rank

    job, _ = run(tmp_path, lambda: {"state": {"own": torch.zeros(LARGE), "same": torch.zeros(LARGE)}}, update)
    wanted = digests_wanted({rank.rank: rank.standing() for rank in job.ranks}, job.evidence)
    assert wanted == {0: ("state.same",), 1: ("state.same",)}


def test_a_rank_that_is_intervals_behind_does_not_wait_for_an_answer(monkeypatch):
    monkeypatch.setattr(threading.Condition, "wait_for", lambda *_: pytest.fail("it waited"))
    behind = copier.Copier(lambda message: None, (5,))
    behind.skip(m.Skip(0, 10))
    behind.at_commit(0, 4, 5, b"")


@pytest.mark.parametrize("small", [0, 4])
def test_a_buffer_that_is_large_on_one_rank_and_small_on_another_comes_back_on_both(tmp_path, small):
    def start(job):
        models = [nn.Identity() for _ in range(2)]
        for model in models:
            model.register_buffer("bank", torch.empty(0))
        return models, [job.protect(model=model) for model in models]

    models, guards = start(job := InProcessJob(tmp_path, world_size=2))
    models[0].bank, models[1].bank = torch.rand(30_000), torch.rand(small)
    for guard in guards:
        guard.commit()
    resumed, _ = start(InProcessJob(tmp_path, job.save(), world_size=2))
    assert all(torch.equal(before.bank, after.bank) for before, after in zip(models, resumed, strict=True))
