"""Each health check by itself: on a fake NVML library, on a fake sysfs tree, and with real commands."""

import os
import shutil
import signal
import threading

import pytest
from support.fake_nvml import build_nvml
from support.launching import DEADLINE, marked_processes
from support.preloaded import MARK

from safelaunch.launcher.health import examiner, infiniband, nvml, space
from safelaunch.launcher.health.command import KEPT_BYTES, CheckCommand
from safelaunch.launcher.health.symptoms import Symptom
from safelaunch.launcher.loop import Loop
from safelaunch.launcher.protocol.health import Health


class Checks:
    def __init__(self, probes, command=None):
        self.loop, self.warnings = Loop(None), []
        self.examiner = examiner.HealthExaminer(self.loop, probes, command)
        self.examiner.doubted.subscribe(self.warnings.append)

    def __call__(self):
        self.examiner.examine((answers := []).append)
        assert self.loop.until(lambda: answers, DEADLINE)
        self.health = answers[0]
        return self.health.problem and self.health.problem.removesuffix(examiner.HINT)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_nvml(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def plant(library, tmp_path, monkeypatch):
    monkeypatch.setattr(nvml, "LIBRARY", str(library))
    monkeypatch.setenv("FAKE_GPUS", str(tmp_path))
    return lambda figures: [(tmp_path / name).write_text(str(value)) for name, value in figures.items()]


@pytest.fixture
def port(tmp_path, monkeypatch):
    monkeypatch.setattr(infiniband, "DEVICES", tmp_path)
    monkeypatch.setattr(infiniband, "FLAP_SECONDS", 0)
    for device, first in {"mlx5_0": "4: ACTIVE", "mlx5_1": "1: DOWN", "mlx5_10": "4: ACTIVE"}.items():
        (port := tmp_path / device / "ports/1").mkdir(parents=True)
        (port / "state").write_text(first + "\n")
    return port


VISIBLE = "CUDA_VISIBLE_DEVICES"
LOST = {"error-1": 15}


@pytest.mark.parametrize(
    ("variables", "before", "after", "problem", "warning"),
    [
        ({}, {}, {}, None, None),
        ({}, {}, LOST, "GPU 1 has fallen off the bus", None),
        ({}, {}, {"error-0": 16}, "GPU 0 needs a reset", None),
        ({}, {"ecc-1": 5}, {}, None, None),
        ({}, {"ecc-1": 5}, {"ecc-1": 0}, None, None),
        ({}, {"ecc-1": 5}, {"ecc-1": 7}, "GPU 1 has had uncorrected ECC errors since the launch (2)", None),
        ({}, {}, {"failed-0": 1}, "GPU 0 has failed to remap a bad row of its memory", None),
        ({}, {}, {"pending-0": 1}, None, "its next reset"),
        ({}, {"volta-1": 1}, {"pending-1": 1}, None, "its next reset"),
        ({}, {"consumer-0": 1}, {"ecc-0": 9}, None, None),
        ({}, {}, {"error-1": 999}, None, "GPU 1 cannot be checked"),
        ({}, {"init-0": 9}, {}, None, "the GPUs cannot be checked: nvmlInit_v2 gives NVML's error 9"),
        ({}, {}, {"error-2": 15}, None, None),
        ({VISIBLE: "3,2,1"}, {}, LOST, None, None),
        ({VISIBLE: "3, 1"}, {}, LOST, "GPU 1 has fallen off the bus", None),
        ({VISIBLE: "0,-1,1"}, {}, LOST, None, None),
        ({VISIBLE: ""}, {"init-0": 9}, LOST, None, None),
        ({VISIBLE: "GPU-10ab"}, {}, LOST, "GPU 1 has fallen off the bus", None),
        ({VISIBLE: "GPU-00ab,GPU-30ab-cdef"}, {}, LOST, None, None),
        ({VISIBLE: "MIG-12"}, {}, LOST, None, "a MIG instance"),
        ({}, {"model-3": 1}, LOST, None, "GPU 1 has fallen off the bus"),
        ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, {"model-3": 1}, LOST, "GPU 1 has fallen off the bus", None),
    ],
)
def test_the_gpus_of_two_workers(plant, variables, before, after, problem, warning):
    checks = Checks({"the GPUs": nvml.Gpus(2, variables, True)})
    plant(before)
    assert checks() is None
    plant(after)
    assert checks() == checks() == problem
    assert [warning in text for text in checks.warnings] == [True] * (warning is not None)


@pytest.mark.parametrize("has_gpu", [False, True])
def test_without_the_library_only_a_node_with_a_gpu_is_warned(tmp_path, monkeypatch, has_gpu):
    monkeypatch.setattr(nvml, "LIBRARY", str(tmp_path / "missing.so"))
    monkeypatch.setattr(nvml, "_CONTROL_DEVICE", str(tmp_path if has_gpu else tmp_path / "missing"))
    checks = Checks({"the GPUs": nvml.Gpus(1, {}, True)})
    assert checks() is checks() is None and len(checks.warnings) == has_gpu


@pytest.mark.parametrize(
    ("variables", "state", "outcome"),
    [
        ({}, "4: ACTIVE", "well"),
        ({}, "1: DOWN", "warned"),
        ({"NCCL_IB_HCA": "mlx5"}, None, "sick"),
        ({"NCCL_IB_HCA": "mlx5"}, "2: INIT", "warned"),
        ({"NCCL_IB_DISABLE": "1"}, "1: DOWN", "well"),
        ({"NCCL_IB_HCA": "mlx5_1"}, "1: DOWN", "sick"),
        ({"NCCL_IB_HCA": "=mlx5_1"}, "1: DOWN", "well"),
        ({"NCCL_IB_HCA": "mlx5_0,mlx5_10:2"}, "1: DOWN", "well"),
        ({"NCCL_IB_HCA": "^=mlx5_10:1"}, "1: DOWN", "well"),
        ({"NCCL_IB_HCA": "^mlx5_0"}, "1: DOWN", "sick"),
    ],
)
def test_infiniband_ports(tmp_path, port, variables, state, outcome):
    checks = Checks({"InfiniBand": infiniband.InfinibandPorts(variables, True)})
    assert checks() is None
    shutil.rmtree(tmp_path / "mlx5_10") if state is None else (port / "state").write_text(state + "\n")
    problem = checks()
    assert ("mlx5_10:1 was active" in (problem or ""), len(checks.warnings)) == (outcome == "sick", outcome == "warned")


@pytest.mark.parametrize(("uses_gpus", "comes_back"), [(True, True), (False, False), (True, False)])
def test_the_last_port_goes_down(port, monkeypatch, uses_gpus, comes_back):
    probe = infiniband.InfinibandPorts({"NCCL_IB_HCA": "^mlx5_0"}, uses_gpus)
    assert not list(probe())
    (port / "state").write_text("1: DOWN")
    if comes_back:
        monkeypatch.setattr(infiniband, "FLAP_SECONDS", DEADLINE)
        monkeypatch.setattr(infiniband.time, "sleep", lambda _: (port / "state").write_text("4: ACTIVE"))
    assert [symptom.is_sure for symptom in probe()] == ([] if comes_back else [uses_gpus])


@pytest.mark.parametrize(("visible", "is_sure"), [(None, False), ("0,1,2", False), ("0,1", True)])
def test_a_gpu_that_the_job_may_not_use_only_warns(plant, visible, is_sure):
    variables = {} if visible is None else {VISIBLE: visible}
    plant({"failed-0": 1})
    checks = Checks({"the GPUs": nvml.Gpus(2, variables, nvml.has_one_each(2, variables))})
    assert (checks() is not None, len(checks.warnings)) == (is_sure, not is_sure)
    assert ("--no-builtin-checks" in (checks.health.problem or "")) == is_sure and not checks.health.lacks_space


@pytest.mark.parametrize("run_is_full", [False, True])
def test_a_full_folder_only_warns_if_the_run_is_full_too_under_another_device_number(monkeypatch, run_is_full):
    monkeypatch.setattr(space, "_CLEANING_SECONDS", 0)
    monkeypatch.setattr(space, "_shortage", lambda folder: "none is free" if folder == "/" or run_is_full else None)
    checks = Checks({"/": lambda: space.look_at("/", lambda: "/proc")})
    assert (checks() is None) == run_is_full != checks.health.lacks_space


def test_a_builtin_check_that_hangs_warns_once_and_is_not_waited_for_again(monkeypatch):
    freed, calls = threading.Event(), []

    def hangs():
        calls.append(None)
        freed.wait()
        return [Symptom("it is broken")]

    checks = Checks({"the disk": hangs})
    monkeypatch.setattr(examiner, "PROBE_SECONDS", 0.01)
    assert checks() is None
    monkeypatch.setattr(examiner, "PROBE_SECONDS", 10 * DEADLINE)
    assert checks() is None
    assert checks.warnings == ["the disk cannot be checked: no answer within 0.01 s"]
    freed.set()
    assert checks.loop.until(lambda: not checks.examiner._running, DEADLINE)
    assert checks() == "it is broken" and len(calls) == 2


def test_a_question_during_a_round_gets_a_later_look():
    looks = iter([[], [Symptom("it is broken")]])
    checks = Checks({"the disk": lambda: next(looks)})
    checks.examiner.examine((first := []).append)
    assert checks() == "it is broken" and first == [Health()]


def command(text, tmp_path, seconds=DEADLINE):
    return CheckCommand(text, seconds, {**os.environ, MARK: str(tmp_path)})


@pytest.mark.parametrize(
    ("text", "problem", "lacks"),
    [
        ("echo fine; cat", None, False),
        ("setsid sleep 999 & (sleep 999 &)", None, False),
        ("yes | head -n 1; exit 3", "ended with status 3: y", False),
        ("echo a; echo b >&2; false", "ended with status 1\n  a\n  b", False),
        (r"printf '\033[2J{0}%%s\377'; false", "ended with status 1: \\x1b[2J{0}%s\ufffd", False),
        ("sleep 999 & kill -9 0", "was killed by signal 9", False),
        ("no-such-check 2> /dev/null", "ended with status 127", True),
    ],
)
def test_a_command(tmp_path, text, problem, lacks):
    assert command(text, tmp_path).run() == Health(problem and f"--health-check {problem}", lacks)
    assert len(marked_processes(str(tmp_path))) <= 1  # the runner, which is about to exit


def test_only_the_head_and_the_tail_of_long_output_are_kept(tmp_path):
    problem = command("echo first; head -c 20000000 /dev/zero | tr '\\0' x; echo last; false", tmp_path).run().problem
    assert "first" in problem and problem.endswith("last") and "bytes cut" in problem and len(problem) < 3 * KEPT_BYTES


def test_at_the_deadline_all_of_a_command_is_ended_however_much_it_prints(tmp_path):
    health = command("trap '' TERM; setsid sleep 999 & yes", tmp_path, 0.3).run()
    assert health.problem.startswith("--health-check did not end within 0.3 s")
    assert len(marked_processes(str(tmp_path))) <= 1


def test_a_check_that_a_signal_ends_gives_no_answer(tmp_path):
    checks = Checks({}, lambda: command("sleep 999", tmp_path))
    checks.examiner.examine(pytest.fail)
    checks.loop.request_stop(signal.SIGTERM)
    checks.examiner.stop()
    assert checks.loop.until(lambda: checks.examiner._command is None, DEADLINE)
