"""What a step costs on a simulated GPU, that its late commit records the right values, and CUDA graphs."""

import contextlib
import pickle
import threading
from types import SimpleNamespace

import pytest
import torch
from support.in_process_job import InProcessJob
from support.simulated_device import DEADLINE, Blocked, ErrorType, Event, Group, Simulated, stuck_in
from torch import nn

from safelaunch import messages as m
from safelaunch import smallstate
from safelaunch.handlers import guard as guards
from safelaunch.handlers.control import groups_adapter
from safelaunch.handlers.state import gathering, graphs, late
from safelaunch.launcher.saving.coverage import Uncovered
from safelaunch.saved import load_plain

WARM = 4  # the first commits look closer, and build the table of addresses


class Training:
    """A loop with all that used to wait: buffers, a scaler, a fused optimizer, a tensor rate and a running sum."""

    def __init__(self, layers=2):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(layers)))
        self.model.register_buffer("mean", torch.zeros(4))
        self.model.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=torch.tensor(0.01), fused=True)
        self.scaler, self.sums = torch.amp.GradScaler("cpu", growth_interval=3), {"loss": torch.zeros(())}
        self.inputs = torch.randn(8, 4)

    def protect(self, job, gpu=None):
        self.guard = job.protect(gpu, model=self.model, optimizer=self.optimizer, scaler=self.scaler, sums=self.sums)
        return self

    def passes(self):
        self.optimizer.zero_grad()
        outputs = self.model(self.inputs)
        self.scaler.scale(loss := outputs[:, 0].square().mean()).backward()
        self.model.mean.add_(outputs.detach().mean(0))
        self.model.count.add_(1)
        self.sums["loss"].add_(loss.detach())

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.param_groups[0]["lr"].mul_(0.9)

    def steps(self, count, gpu=None):
        with gpu.running() if gpu else contextlib.nullcontext():
            for _ in range(count):
                self.passes()
                self.update()
                self.guard.commit()
        return self

    def state(self):
        return self.model.state_dict(), self.optimizer.state_dict()["state"], self.scaler.state_dict(), self.sums


def assert_resumes(tmp_path, saved, steps):
    resumed = Training().protect(InProcessJob(tmp_path, saved))
    assert resumed.guard.step == steps
    undisturbed = Training().protect(InProcessJob(tmp_path)).steps(steps + 1)
    torch.testing.assert_close(resumed.steps(1).state(), undisturbed.state(), rtol=0, atol=0)


@pytest.fixture
def warm(tmp_path):
    job, gpu = InProcessJob(tmp_path), Simulated()
    training = Training().protect(job, gpu).steps(WARM, gpu)
    training.guard.settle()
    gpu.synchronisations.clear()
    return job, gpu, training


def commit_behind(kernel, gpu, training):
    """A step whose update is queued behind `kernel`, so that a commit which read too soon would get old values."""
    with gpu.running():
        training.passes()
        with training.guard.updating():
            gpu.launch(kernel)
            training.update()
        training.guard.commit()


def test_a_step_waits_once_and_resumes_exactly(warm, tmp_path):
    job, gpu, training = warm
    with gpu.running():
        for _ in range(3):
            training.passes()
            training.update()
            training.guard.commit()
    assert [wait.what for wait in gpu.waits()] == ["Event.synchronize"] * 3
    assert_resumes(tmp_path, job.save(), WARM + 3)


def test_a_commit_returns_at_once_and_counts_when_the_device_has_done_it(warm, tmp_path):
    job, gpu, training = warm
    rank = job.ranks[0]
    rank.update_census = (announced := threading.Event()).set
    commit_behind(slow := Blocked(), gpu, training)
    assert slow.running.wait(DEADLINE)
    training.guard.note_break(1, fetched=False)
    assert training.guard.step == WARM + 1 and rank.gate.position() == (WARM, True)
    assert isinstance(job.plan(settles=False), Uncovered)
    progress = rank.journal.progress()  # which is what a kill would leave
    assert (rank.journal.records()[-1].step, progress.serial, progress.began) == (WARM, WARM, WARM + 1)
    slow.ended.set()
    assert announced.wait(DEADLINE)  # with no help from the training thread
    assert (rank.journal.progress().serial, rank.journal.progress().broken_off) == (WARM + 1, 1)
    assert_resumes(tmp_path, job.save(), WARM + 1)


def test_a_commit_that_an_abort_released_never_counts(warm, monkeypatch):
    job, gpu, training = warm
    commit_behind(Group(gpu).join(monkeypatch).abort, gpu, training)
    assert isinstance(job.plan(), Uncovered) and job.ranks[0].journal.records()[-1].step == WARM
    with pytest.raises(RuntimeError, match="aborted"):
        training.steps(1, gpu)


def test_an_error_in_the_next_steps_collective_does_not_cost_the_commit(warm, tmp_path, monkeypatch):
    job, gpu, training = warm
    group = Group(gpu).join(monkeypatch)
    training.steps(1, gpu)
    all_reduce = group.collective()
    training.guard.allow_settling()

    def next_step():
        with pytest.raises(RuntimeError, match="aborted"):
            training.steps(1, gpu)

    with stuck_in(next_step, all_reduce):
        group.fail()
        saved = job.save()
    monkeypatch.undo()
    assert_resumes(tmp_path, saved, WARM + 1)


@pytest.fixture
def no_aborts(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    monkeypatch.setattr(groups_adapter, "_aborts", 0)


def test_training_goes_on_after_a_timeout_that_aborted_nothing(warm, no_aborts, monkeypatch):
    job, gpu, training = warm
    Group(gpu).join(monkeypatch).fail(ErrorType.TIMEOUT)
    training.steps(2, gpu)
    assert job.plan().step == WARM + 2


@pytest.mark.parametrize("abort", [None, "by the script", "by a wait that is under way"])
def test_an_error_before_a_commit_counts_costs_it_only_if_an_abort_is_possible(warm, no_aborts, monkeypatch, abort):
    job, gpu, training = warm
    group = type("Counted", (Group,), {})(gpu).join(monkeypatch)
    groups_adapter.count_aborts(type(group))
    monkeypatch.setattr(groups_adapter, "_open_waits", int(abort == "by a wait that is under way"))
    commit_behind(group.abort if abort == "by the script" else group.fail, gpu, training)
    assert isinstance(job.plan(), Uncovered) == bool(abort)
    assert job.ranks[0].journal.records()[-1].step == WARM + (not abort)


def test_a_save_from_a_signal_handler_follows_the_commit_that_it_interrupted(warm):
    job, gpu, training = warm
    rank, asked = job.ranks[0], []
    gpu.settler.close()
    gpu.settler._serve = lambda: None  # so the training thread closes the commit
    training.steps(1, gpu)
    rank.save_calls = SimpleNamespace(ask=lambda call, step, *_: asked.append((step, rank.gate.position())))
    append = rank.journal.append
    rank.journal.append = lambda record: (training.guard.save(), append(record))
    (thread := threading.Thread(target=gpu.drain, daemon=True)).start()
    thread.join(DEADLINE)
    assert asked == [(WARM + 1, (WARM + 1, False))]


def test_events_are_asked_with_their_device_current(warm, monkeypatch):
    _, gpu, training = warm
    current, seen = threading.local(), []

    @contextlib.contextmanager
    def device(chosen):
        current.device = chosen
        yield
        del current.device

    gpu.device = device
    monkeypatch.setattr(Event, "query", lambda _: seen.append(hasattr(current, "device")))
    training.steps(1, gpu).guard.settle()
    gpu.marker([training.inputs])()
    assert len(seen) >= 2 and all(seen)


def test_samples_follow_any_optimizer_tensor_whose_memory_has_moved(warm):
    _, gpu, training = warm
    storage = list(training.optimizer.state.values())[2]["exp_avg"].untyped_storage()
    other = storage.clone()
    storage._swap_data_ptr_(other)  # as after resize_(0) and back, but the old block stays readable
    training.steps(1, gpu).guard.settle()
    assert training.guard.why_dirty() is None


@pytest.mark.parametrize("through", ["a NumPy view", "a pickle of its own"])
def test_a_commit_waits_for_pinned_memory_that_it_reads_indirectly(tmp_path, through):
    gpu, host, model = Simulated(), torch.zeros(4), nn.Linear(1, 1)
    gpu.pin(host.data_ptr(), host.nbytes)

    class Stats:
        def state_dict(self):
            is_view = through == "a NumPy view"
            return {"value": host.numpy()[1:] if is_view else smallstate.dumps(host, lambda _: False)[0]}

        def load_state_dict(self, state):
            self.value = load_plain(state["value"]) if isinstance(state["value"], bytes) else state["value"]

    guard = (job := InProcessJob(tmp_path)).protect(gpu, model=model, stats=Stats())
    for value in (1, 2, 3):
        with guard.updating():
            gpu.copy_to_host(host, torch.full((4,), float(value)))
        guard.commit()
    InProcessJob(tmp_path, job.save()).protect(model=model, stats=(resumed := Stats()))
    assert set(resumed.value.tolist()) == {3}


def test_a_rank_that_fails_just_after_a_commit_first_lets_it_count(warm):
    job, gpu, training = warm
    commit_behind(slow := Blocked(), gpu, training)
    ended = gpu.settler._open.ended
    wait = ended.wait
    ended.wait = lambda seconds: (slow.ended.set(), wait(DEADLINE))
    training.guard.note_error(ValueError())
    assert job.ranks[0].gate.position() == (WARM + 1, False)


def test_a_late_commit_still_tells_of_weights_that_are_not_finite(warm):
    job, gpu, training = warm
    commit_behind(lambda: training.model[0][0].bias.data.fill_(float("nan")), gpu, training)
    training.guard.settle()
    assert m.NotFinite(WARM + 1, "model.0.0.bias") in job.ranks[0].said


def test_on_request_a_commit_counts_before_it_returns(tmp_path, monkeypatch):
    monkeypatch.setenv(guards.WAIT_VARIABLE, "1")
    job, gpu = InProcessJob(tmp_path), Simulated()
    training = Training().protect(job, gpu).steps(WARM, gpu)
    gpu.synchronisations.clear()
    training.steps(1, gpu)
    assert len(gpu.waits()) == 2 and job.ranks[0].journal.records()[-1].step == WARM + 1


@pytest.mark.parametrize("length", [4, 20000], ids=["small", "large"])
def test_a_commit_waits_for_a_copy_into_protected_memory_of_the_host(tmp_path, length):
    job, gpu, kept = InProcessJob(tmp_path), Simulated(), {"copy": torch.zeros(length)}
    gpu.pin(kept["copy"].data_ptr(), kept["copy"].nbytes)
    model = nn.Linear(1, 1)
    model.register_buffer("on_device", torch.zeros(1))
    guard = job.protect(gpu, model=model, kept=kept)
    for value in (1, 2, 3):
        with guard.updating():
            gpu.copy_to_host(kept["copy"], torch.full((length,), float(value)))
        guard.commit()
    resumed = {"copy": torch.zeros(length)}
    InProcessJob(tmp_path, job.save()).protect(model=model, kept=resumed)
    assert resumed["copy"].eq(3).all()


def test_a_commit_passes_torch_no_more_tensors_for_a_larger_model(tmp_path):
    class Operands(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ not in ("data_ptr", "__get__"):  # plain fields of the host's
                self.count += len(torch.utils._pytree.tree_leaves(args))
            return function(*args, **(kwargs or {}))

    def operands(layers):
        gpu = Simulated()
        training = Training(layers).protect(InProcessJob(tmp_path), gpu).steps(WARM, gpu)
        with gpu.running():
            training.passes()
            training.update()
        with Operands() as seen:
            training.guard.commit()
        return seen.count

    assert operands(1) == operands(5)


def test_a_read_by_address_that_gives_other_bytes_is_given_up(monkeypatch):
    memory, said = torch.arange(64, dtype=torch.uint8), []
    monkeypatch.setattr(gathering, "remark", said.append)
    monkeypatch.setattr(gathering, "tensor_over", lambda _, nbytes, dtype, device: torch.zeros(nbytes, dtype=dtype))
    gather = gathering.Gatherer([memory[40:43], memory[:0], memory[8:10]])
    assert [gather().tolist() for _ in range(5)] == [[40, 41, 42, 8, 9]] * 5
    assert len(said) == 1 and "other bytes" in said[0]


@pytest.mark.parametrize("length", [1, 239, 240, 255, 256, 65519, 65536, 70000])
def test_values_take_the_place_of_their_placeholders_in_nested_pickles(length):
    values = torch.arange(length).to(torch.uint8)
    odd = torch.tensor([[1 + 2j, 3j], [4, 5]]).t().conj()

    def capture():
        state = {"values": values, "odd": odd, "again": values, "none": torch.empty(0)}
        inner = smallstate.dumps(state, lambda _: False, None, late.tensor_bytes)[0]
        numbers = [late.number(torch.tensor(-3)), late.number(torch.tensor([0.5], dtype=torch.bfloat16))]
        return pickle.dumps([inner, numbers, numbers[0]], 5)

    inner, numbers, again = pickle.loads(late.as_committed(capture, lambda _: True))
    assert (numbers, type(again)) == ([-3, 0.5], int)
    expected = {"values": values, "odd": odd, "again": values, "none": torch.empty(0)}
    torch.testing.assert_close(load_plain(inner), expected, rtol=0, atol=0)


def test_a_placeholder_that_was_kept_from_another_commit_is_refused():
    kept = late.LateReads(lambda source: source(), lambda _: True).during(lambda: late.number(torch.ones(())))
    with pytest.raises(RuntimeError, match="another commit"):
        late.as_committed(lambda: pickle.dumps(kept, 5))


def test_small_state_on_a_device_is_known_to_be_unchanged(warm):
    _, gpu, training = warm
    with gpu.running():
        assert training.guard._state.changed_small() == set()
        training.sums["loss"].add_(1)
        assert training.guard._state.changed_small() == {"sums"}


@pytest.fixture
def gpu():
    """A device whose graphs are followed, as a worker's are from its start."""
    gpu = Simulated()
    undo = graphs.follow(gpu.CUDAGraph)
    yield gpu
    undo()
    graphs.before_replay(None)


class Graphed:
    """Each replay of the whole step takes 1 from every weight."""

    def __init__(self, gpu):
        self.gpu, self.model = gpu, nn.Sequential(nn.Linear(1, 3, bias=False), nn.Identity())
        nn.init.zeros_(self.model[0].weight)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)

    def protect(self, job):
        self.guard = job.protect(self.gpu, model=self.model, optimizer=self.optimizer)

    def capture(self, *parts):
        with self.gpu.running(), self.gpu.graph(graph := self.gpu.CUDAGraph()):
            for part in parts:
                part()
        return graph

    def passes(self):
        self.model(torch.ones(1)).sum().backward()

    def saved_weights(self, tmp_path, saved):
        other = Graphed(None)
        other.protect(InProcessJob(tmp_path, saved))
        return other.model[0].weight.flatten().tolist()


@pytest.mark.parametrize("order", ["captured first", "protected first", "no hook tells of the step"])
def test_a_replay_that_holds_the_step_passes_the_gate(gpu, tmp_path, order):
    job, training = InProcessJob(tmp_path), Graphed(gpu)
    if order == "protected first":
        training.protect(job)
    weight = training.model[0].weight
    step = (lambda: weight.data.sub_(weight.grad)) if order.startswith("no hook") else training.optimizer.step
    graph = training.capture(training.passes, step)
    if order != "protected first":
        training.protect(job)
    assert not job.ranks[0].gate.updating
    for _ in range(2):
        graph.replay()
        training.guard.commit()
    second = job.save()

    graph.replay()  # it is only queued, so every sample is still that of the commit
    assert isinstance(job.plan(), Uncovered)
    training.guard.commit()

    gate, waiting = job.ranks[0].gate, Blocked()
    wait = gate._changed.wait
    gate._changed.wait = lambda: (waiting.running.set(), wait())
    gate.close()
    with stuck_in(graph.replay, waiting):
        gpu.training.run()
        third = job.save(2)
        gate.open()
    assert [training.saved_weights(tmp_path, saved) for saved in (second, third)] == [[-2] * 3, [-3] * 3]


@pytest.mark.parametrize("update", ["eager", "in a graph of its own"])
def test_a_replay_of_the_passes_alone_leaves_the_rank_clean(gpu, tmp_path, update):
    job, training = InProcessJob(tmp_path), Graphed(gpu)
    training.protect(job)
    passes = training.capture(training.passes)
    step = training.optimizer.step if update == "eager" else training.capture(training.optimizer.step).replay
    with gpu.running():
        passes.replay()
        step()
        training.guard.commit()
    passes.replay()
    gpu.launch(all_reduce := Blocked())
    with stuck_in(step, all_reduce):
        assert training.saved_weights(tmp_path, job.save()) == [-1] * 3


def test_beside_a_hidden_update_another_graph_leaves_the_rank_clean(gpu, tmp_path, monkeypatch):
    job, training, said = InProcessJob(tmp_path), Graphed(gpu), []
    weight = training.model[0].weight
    step = training.capture(training.passes, lambda: weight.data.sub_(weight.grad))
    evaluation = training.capture(lambda: training.model(torch.ones(1)))
    training.protect(job)
    for number in (1, 2, 3):
        step.replay()
        training.guard.commit()
        evaluation.replay()
        assert job.plan().step == number
    step.replay()
    monkeypatch.setattr(guards, "remark", said.append)
    training.guard.save()
    assert job.ranks[0].gate.updating and "saved nothing" in said[0]


def test_a_capture_after_a_snapshot_is_not_taken_for_the_next_step(gpu, tmp_path):
    job, training = InProcessJob(tmp_path), Graphed(gpu)
    training.protect(job)
    training.guard.commit()
    training.guard.testify()  # so the next step's inputs are wanted at once, which takes a wait
    training.capture(training.passes)
    assert not training.guard._check.has_seen


def test_a_rescue_does_not_break_a_capture(gpu, tmp_path):
    job, training, saved = InProcessJob(tmp_path), Graphed(gpu), []
    training.protect(job)
    training.guard.commit()
    rescue = threading.Thread(target=lambda: saved.append(job.save()))
    training.capture(rescue.start, rescue.join)
    assert training.saved_weights(tmp_path, saved[0]) == [0] * 3


def test_a_commit_inside_a_capture_is_refused(gpu, tmp_path):
    training = Graphed(gpu)
    training.protect(InProcessJob(tmp_path))
    with pytest.raises(RuntimeError, match="after each replay"):
        training.capture(training.passes, training.optimizer.step, training.guard.commit)
