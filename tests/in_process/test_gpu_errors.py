"""When an error of NCCL fails a rank, which of torch's own aborts are off, and what NCCL's recorder says is pending."""

import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support.fake_cuda import build_cuda
from support.in_process_job import InProcessJob
from support.simulated_device import Group, Simulated, stuck_in

from safelaunch import messages as m
from safelaunch.handlers.control import groups_adapter, pulse
from safelaunch.handlers.control.ending import AttemptEnd
from safelaunch.handlers.failure.error_watch import ErrorWatch, MainThread
from safelaunch.handlers.failure.recorder_adapter import Recorders
from safelaunch.handlers.state import graphs
from safelaunch.launcher.node.environment import leaves_errors_to_script, nccl_variables

HANDLING, MONITOR, RETHROW, HEARTBEAT = (
    f"TORCH_NCCL_{name}"
    for name in ("ASYNC_ERROR_HANDLING", "ENABLE_MONITORING", "RETHROW_CUDA_ERRORS", "HEARTBEAT_TIMEOUT_SEC")
)


def failed_at(
    monkeypatch, position=lambda now: 0, progress=lambda now: 0, handling=(), until=1000, left=False, state="COMM_ERROR"
):
    """When the watch fails a rank whose group has had an error from second 10 to `until`."""
    sent = []
    monkeypatch.setenv(RETHROW, "0")
    watch = ErrorWatch(AttemptEnd(sent.append), left)
    for now in range(300):
        states = {"0": "SUCCESS", **({"3": state} if 10 <= now < until else {})}
        monkeypatch.setattr(groups_adapter, "group_errors", states.copy)
        watch.look(MainThread((position(now), 0), progress(now), "", lambda now=now: now in handling), now)
        if sent:
            assert sent[0].fault.from_peer and "process group 3" in sent[0].fault.message
            return now
    return None


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        pytest.param({}, 12, id="blocked"),
        pytest.param({"progress": lambda now: min(now, 13)}, 15, id="runs ahead of its GPU"),
        pytest.param({"position": lambda now: now}, 130, id="polls for ever"),
        pytest.param({"handling": [11], "until": 100}, None, id="catches it and makes a new group"),
        pytest.param({"handling": range(11, 300)}, 130, id="is stuck in its handler"),
        pytest.param({"progress": lambda now: now // 30, "handling": [11]}, None, id="trains on without the group"),
        pytest.param({"left": True, "until": 75}, None, id="waits for the watchdog's abort"),
        pytest.param({"left": True}, 130, id="was to handle it and does not"),
    ],
)
def test_an_error_fails_a_rank_that_does_not_deal_with_it(monkeypatch, script, expected):
    assert failed_at(monkeypatch, **script) == expected


@pytest.mark.parametrize(
    ("mode", "left", "blocking", "expected"),
    [("0", True, "0", None), ("0", False, "0", 12), ("2", True, "0", 130), ("0", True, "1", 130)],
)
def test_a_slow_collective_is_no_error_if_the_user_has_turned_timeouts_off(monkeypatch, mode, left, blocking, expected):
    monkeypatch.setenv(HANDLING, mode)
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", blocking)
    monkeypatch.setattr(groups_adapter, "_aborts", 0)
    assert failed_at(monkeypatch, left=left, state="TIMEOUT") == expected


@pytest.mark.parametrize(("left", "seconds"), [(False, 600), (True, float("inf"))])
def test_the_agent_gets_no_timeout_to_enforce_if_the_user_has_turned_them_off(record, monkeypatch, left, seconds):
    monkeypatch.setenv(HANDLING, "0")
    monkeypatch.setattr(groups_adapter, "_aborts", 0)
    monkeypatch.setattr(pulse.PulseSender, "_beat", lambda _: None)
    sender = pulse.PulseSender(print, int, int, ErrorWatch(AttemptEnd(print), left))
    record.collective()
    sender._read_record(False)
    assert sender._collective.timeout == seconds


def test_the_pulse_reads_no_entries_during_a_capture_and_outlives_a_refused_query(record, monkeypatch):
    gpu = Simulated()
    graphs.follow(gpu.CUDAGraph)()
    monkeypatch.setattr(pulse.PulseSender, "_beat", lambda _: None)
    sender = pulse.PulseSender(print, int, int)
    sender._recorders._nccl = lambda *what: (gpu.check_call("query"), record.dump(*what))[1]
    record.receive()
    with gpu.graph(gpu.CUDAGraph()):
        sender._read_record(True)
        assert sender._recorders.oldest_pending() is None
    sender._read_record(True)
    assert sender._collective.name == "recv 0<-1"


def test_an_error_that_comes_while_the_gate_waits_fails_the_rank_and_leaves_it_clean(tmp_path, monkeypatch):
    monkeypatch.setenv(RETHROW, "0")
    job, gpu, model, sent = InProcessJob(tmp_path), Simulated(), torch.nn.Linear(50, 50), []
    optimizer, group = torch.optim.SGD(model.parameters()), Group(gpu).join(monkeypatch)
    guard, watch = job.protect(gpu, model=model, optimizer=optimizer), ErrorWatch(AttemptEnd(sent.append), False)
    guard.commit()
    guard.settle()  # where an abort is possible, an error voids a commit that does not count yet
    all_reduce = group.collective()

    def step():
        with pytest.raises(RuntimeError, match="aborted"):
            optimizer.step()

    with stuck_in(step, all_reduce):
        for now in range(20):
            if now == 17:
                assert not sent
                group.fail()
            watch.look(MainThread((1, 0), 0, "", bool), now)
        assert [message.fault.message for message in sent] == [
            "NCCL error in process group 0: a peer or the network failed"
        ]
        assert job.plan().step == 1 and job.save().exists()


def test_the_watch_does_not_speak_over_the_script():
    sent, fault = [], m.Fault("exception", "", "")
    end = AttemptEnd(lambda message: (sent.append(end.fail_aside(fault)), end.proceed(m.Proceed())))
    end.ask(m.Interrupted(fault))
    end.fail(m.Failed(fault))
    assert sent == [False, False]


def test_groups_that_are_wrapped_or_half_made_do_not_hide_an_error(monkeypatch):
    class Changing:
        _device_types = ("cpu", "cuda")

        def __init__(self, name, backend):
            self.group_name, self._backend = name, backend

        def _get_backend(self, device):
            torch.distributed.distributed_c10d._world.pg_map.pop(self, None)  # as another thread may
            if self._backend is None:
                raise RuntimeError("No backend type associated with device type")
            return self._backend if device == "cuda" else object()

    failed = SimpleNamespace(get_error=lambda: torch._C._distributed_c10d.ErrorType.COMM_ERROR)
    groups = [Changing("0", None), Changing("1", object()), Changing("2", SimpleNamespace(wrapped_pg=failed))]
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_pg_map", dict.fromkeys(groups))
    assert groups_adapter.group_errors() == {"2": "COMM_ERROR"}


def test_the_probe_knows_sticky_errors_and_never_waits_for_a_blocked_driver(tmp_path):
    code = f"""if True:
        import ctypes
        from safelaunch.handlers.failure.native_adapter import DeviceProbe
        assert DeviceProbe().error(300) is None
        driver = ctypes.CDLL("{build_cuda(tmp_path)}/libcuda.so.1")
        for code in 0, 2, 600, 710, 214:
            ctypes.c_int.in_dll(driver, "sticky").value = code
            print(DeviceProbe().error(300))
        ctypes.c_int.in_dll(driver, "blocks").value = 1
        print(DeviceProbe().error(0.01))
    """
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=300).stdout
    assert said.splitlines() == ["None", "None", "None", "device-side assert triggered", "error 214", "None"]


@pytest.mark.parametrize(
    ("given", "able", "expected"),
    [
        ({}, {}, {HANDLING: "0", RETHROW: "0", MONITOR: "0"}),
        ({}, {"timed": False}, {HANDLING: "1"}),
        ({}, {"watched": False}, {HANDLING: "0"}),
        ({}, {"ends_hangs": False}, {HANDLING: "0", RETHROW: "0"}),
        ({HANDLING: "1"}, {}, {HANDLING: "1"}),
        ({HANDLING: "0"}, {}, {HANDLING: "0"}),
        ({HEARTBEAT: "60"}, {}, {HANDLING: "0", RETHROW: "0"}),
        ({MONITOR: "1", RETHROW: "1"}, {}, {HANDLING: "0", RETHROW: "1", MONITOR: "1"}),
    ],
)
def test_torchs_aborts_are_off_only_where_we_stand_in_and_the_user_has_not_chosen(given, able, expected):
    assert nccl_variables(given, **{"timed": True, "watched": True, "ends_hangs": True, **able}) == expected
    assert leaves_errors_to_script(given) == (given == {HANDLING: "0"})


class NcclRecord:
    """One group's entries and status, kept as ProcessGroupNCCL keeps them. Each call returns what ends its work."""

    def __init__(self):
        self.entries, self.collectives, self.transfers, self.begun, self.ended = [], 0, 0, -1, -1

    def dump(self, with_entries, with_stacks, only_active):
        status = {"last_enqueued_collective": self.begun, "last_completed_collective": self.ended}
        entries = [entry for entry in self.entries if not (only_active and entry["state"] == "completed")]
        return pickle.dumps({"pg_status": {"0": status}, **({"entries": entries} if with_entries else {})})

    def _record(self, name, is_p2p=False, sizes=([4],), number=None):
        entry = {"pg_id": 0, "process_group": ("0", "default_pg"), "profiling_name": f"nccl:{name}", "is_p2p": is_p2p}
        entry |= {"collective_seq_id": self.collectives, "p2p_seq_id": self.transfers, "input_sizes": list(sizes)}
        entry |= {"state": "scheduled", "retired": False, "timeout_ms": 600_000, "time_created_ns": len(self.entries)}
        self.entries.append(entry)
        self.begun = self.begun if number is None else number

        def end():
            entry.update(state="completed", retired=True)
            self.ended = number

        return end

    def collective(self, name="all_reduce", captured=False):
        self.collectives += 1
        return self._record(name, number=None if captured else self.collectives)

    def receive(self):
        self.transfers += 1
        return self._record("recv 0<-1", True, number=self.transfers)

    def batch(self, members=("send 0->1", "recv 0<-1"), captured=False):
        self.transfers += 1
        for name in members:
            self._record(name, True)
        return None if captured else self._record("coalesced", sizes=(), number=self.transfers)

    def coalesced(self, members=("all_reduce", "all_reduce"), closing="coalesced"):
        self.collectives += 1
        for name in members:
            self._record(name)
        return self._record(closing, sizes=(), number=self.collectives)


@pytest.fixture
def record(monkeypatch):
    record, c10d = NcclRecord(), torch._C._distributed_c10d
    monkeypatch.setattr(c10d, "_dump_nccl_trace", record.dump, raising=False)
    monkeypatch.setattr(c10d, "_dump_fr_trace", lambda *_: pickle.dumps({}))
    return record


def pending():
    return (found := Recorders().oldest_pending()) and (found.name, found.number)


@pytest.mark.parametrize(
    ("call", "arguments", "stuck"),
    [
        ("batch", (), ("batch_isend_irecv", 0)),
        ("batch", (["recv 0<-1"],), ("batch_isend_irecv", 0)),
        ("receive", (), ("recv 0<-1", 0)),
        ("coalesced", (), ("all_reduce", 4)),
        ("coalesced", (["_broadcast_oop"] * 2, "ALLGATHER_coalesced"), ("ALLGATHER_coalesced", 4)),
        ("collective", ("allreduce_coalesced",), ("allreduce_coalesced", 4)),
    ],
)
def test_only_what_has_not_ended_is_pending(record, call, arguments, stuck):
    getattr(record, call)(*arguments)()
    assert pending() is None
    end = record.collective()
    assert pending() == ("all_reduce", record.collectives)
    end()
    record.collective()()
    end = getattr(record, call)(*arguments)
    assert pending() == stuck
    end()
    assert pending() is None


def test_an_early_receive_stays_pending_behind_later_work(record):
    record.receive()
    record.batch()()
    record.collective()()
    assert pending() == ("recv 0<-1", 0)


def test_what_a_graph_has_captured_is_not_pending(record, monkeypatch):
    monkeypatch.setattr(groups_adapter, "_captured_transfer", True)
    for _ in range(5):
        record.collective()()
    record.batch(captured=True)
    record.batch(["send 0->1"], captured=True)
    record.collective("allreduce_coalesced", captured=True)
    assert pending() is None
    record.collective()()
    record.collective("broadcast")
    assert pending() == ("broadcast", 8)


@pytest.mark.parametrize("collectives", [0, 1, 9], ids=["a higher number", "the same number", "a lower number"])
def test_a_pulse_shows_a_stuck_batch_whatever_its_number_and_then_its_end(record, monkeypatch, collectives):
    for _ in range(collectives):
        record.collective()()
    end, pulses = record.batch(), []
    look = pulse.Look((1, 1), None, None, False, "", False)
    monkeypatch.setattr(pulse, "look_at", lambda _: look)
    monkeypatch.setattr(pulse.PulseSender, "_beat", lambda _: None)
    monkeypatch.setattr(groups_adapter, "uses_gpu", lambda: True)
    monkeypatch.setattr(groups_adapter, "_unawaited", False)
    monkeypatch.setattr(groups_adapter, "_transferred", True)
    sender = pulse.PulseSender(pulses.append, int, int)
    for _ in range(2):
        sender._take()
    assert (pulses[-1].waiting_in, pulses[-1].collective.name) == ("a collective", "batch_isend_irecv")
    end()
    for _ in range(5):
        sender._take()
    assert (pulses[-1].waiting_in, pulses[-1].collective) == (None, None)
