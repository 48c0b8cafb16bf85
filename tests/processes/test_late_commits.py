"""A whole job on the simulated device, whose commits count only after they have returned."""

import pytest
from support.launching import ROOT, launch, write_script

SCRIPT = """
    import os, signal, sys, threading
    import torch
    import torch.distributed as dist
    sys.path.insert(0, sys.argv[2])
    from support.simulated_device import Simulated
    from safelaunch.handlers import guard as guards, protect
    from safelaunch.handlers.state.settling import Settler

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer, gpu = torch.optim.SGD(model.parameters(), 0.1, 0.9), Simulated()
    guards.Devices = lambda: gpu
    guard = protect(model=model, optimizer=optimizer)

    # The device finishes the failing rank's last update only once that rank waits for it.
    allow, done = Settler.allow, threading.Event()
    Settler.allow = lambda self, seconds: (done.set(), allow(self, 60))
    while guard.step < 8:
        model(torch.rand(4) + dist.get_rank()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        fault = sys.argv[1] if (guard.step, dist.get_rank(), guard.resumed) == (5, 1, False) else "none"
        if fault != "none":
            gpu.launch(done.wait)
        guard.commit()
        if fault == "exception":
            raise ValueError("planted")
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
    if dist.get_rank() == 0:
        print("weights", model.module.weight.tolist())
"""


def run(directory, fault):
    script = write_script(directory, SCRIPT)
    flags = "--nproc-per-node=2", "--local-addr=127.0.0.1", "--run-dir=run"
    return launch(directory, *flags, script, fault, ROOT / "tests").succeeded()


@pytest.mark.slow
def test_an_exception_before_the_device_has_finished_loses_nothing(tmp_path):
    result = run(tmp_path / "failed", "exception")
    recovery = result.report()["recovery"]
    assert (recovery["resume_step"], recovery["exact"]) == (6, True)
    assert "weights" in result.stdout and result.stdout == run(tmp_path / "undisturbed", "none").stdout


@pytest.mark.slow
def test_a_kill_before_the_device_has_finished_keeps_the_step_and_is_not_called_exact(tmp_path):
    recovery = run(tmp_path, "kill").report()["recovery"]
    assert (recovery["resume_step"], recovery["exact"]) == (6, False)
