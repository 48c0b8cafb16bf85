"""Errors of NCCL and CUDA in whole jobs. The groups' error state and the driver are fakes, and all else is real."""

import json

import pytest
from support.fake_cuda import build_cuda
from support.launching import fault, in_turn, launch, manifest, train, write_script

NETWORK = "NCCL error in process group 0: a peer or the network failed; NCCL's last warning: NET/IB: Got completion"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return {"script": "fake_nccl.py", "libraries": build_cuda(tmp_path_factory.mktemp("libraries"))}


def writers(folder):
    return {int(name.split("_")[2]) for name in manifest(folder)["files"] if name.startswith("__")}


def test_ranks_that_a_network_error_has_blocked_are_rescued(tmp_path, undisturbed, job):
    result = train(tmp_path, faults=[fault("network", None, 4)], **job).succeeded()
    assert result.finals() == undisturbed(**job)
    cause, recovery = result.report()["root_cause"], result.report()["recovery"]
    assert (cause["kind"], cause["step"]) == ("exception", 4) and cause["message"].startswith(NETWORK)
    assert " in synchronize\n" in cause["traceback"] and result.stderr.count(NETWORK) == 1
    assert (recovery["resume_step"], recovery["steps_lost"], recovery["exact"]) == (3, 0, True)
    assert NETWORK in json.dumps(
        json.loads((result.run_dir / f"failures/attempt-0/rank-{cause['rank']}.json").read_text())
    )


@pytest.mark.slow
def test_a_script_that_protects_nothing_fails_with_the_error(tmp_path, job):
    faults = [fault("network", 1, 2), fault("blocks", 0, 2)]
    result = train(tmp_path, faults=faults, protected=False, **job)
    cause = result.report()["root_cause"]
    assert (result.status, cause["rank"]) == (1, 1) and cause["message"].startswith(NETWORK)


@pytest.mark.slow
def test_a_peer_that_dies_or_never_comes_is_the_root_cause(tmp_path, undisturbed, job):
    faults = [fault("network", 0, 3), fault("dies once told", 1, 3)]
    faults += [fault("timeout", 0, 6, attempt=1), fault("blocks", 1, 6, attempt=1)]
    result = train(tmp_path, faults=faults, **job).succeeded()
    assert result.finals() == undisturbed(**job)
    died, absent = result.report(0), result.report(1)["root_cause"]
    assert (died["root_cause"]["rank"], died["root_cause"]["message"]) == (1, "killed by SIGKILL")
    assert [(victim["rank"], victim["message"].startswith(NETWORK)) for victim in died["victims"]] == [(0, True)]
    assert (absent["rank"], absent["kind"]) == (1, "hang")


@pytest.mark.slow
def test_a_device_error_is_named_and_its_rank_writes_nothing(tmp_path, undisturbed, job):
    said = {"assert": "device-side assert", "abort": "illegal memory access", "cublas": "device-side assert"}
    faults = in_turn(*(fault(kind, 1, 2 * number) for number, kind in enumerate(said, 1)))
    flags, env = ["--keep-checkpoints=9"], {"TORCH_NCCL_RETHROW_CUDA_ERRORS": "1"}
    result = train(tmp_path, flags=flags, env=env, faults=faults, **job).succeeded()
    assert result.finals() == undisturbed(**job)
    for attempt, words in enumerate(said.values()):
        cause = result.report(attempt)["root_cause"]
        assert (cause["rank"], cause["kind"]) == (1, "exception") and words in cause["message"], cause
        assert result.report(attempt)["recovery"]["steps_lost"] == 0
    assert "killed by SIGABRT" not in result.stderr
    assert writers(result.checkpoints()[-2]) == {0}


@pytest.mark.slow
def test_a_rank_that_ran_out_of_memory_is_rescued(tmp_path, undisturbed, job):
    result = train(tmp_path, ranks=1, faults=[fault("memory", 0, 4)], **job).succeeded()
    assert result.finals() == undisturbed(ranks=1, **job)
    assert result.report()["root_cause"]["message"].endswith("2.00 GiB")
    assert result.notes("step") == list(range(1, 9))


@pytest.mark.slow
def test_a_script_that_handles_the_error_is_left_alone(tmp_path, undisturbed, job):
    result = train(tmp_path, faults=[fault("handles", 1, 4)], **job).succeeded()
    assert result.finals() == undisturbed(**job) and not (result.run_dir / "failures/attempt-0").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("call", "place"), [("dist.all_reduce(sent)", "all_reduce"), ("exchange()", "Work.wait")])
def test_a_hang_after_finished_transfers_names_what_is_really_pending(tmp_path, call, place):
    script = f"""
        import time, torch
        import torch.distributed as dist
        from safelaunch.handlers import long_section
        def exchange():
            batch = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
        with long_section():  # so that the planted pause is the only one that the timeout can end
            dist.init_process_group("gloo")
            rank, sent, received = dist.get_rank(), torch.ones(4), torch.ones(4)
            for _ in range(3):
                exchange()
                dist.all_reduce(sent)
        time.sleep(1000) if rank else {call}
    """
    flags = ["--nproc-per-node=2", "--local-addr=127.0.0.1", "--run-dir=run", "--hang-timeout=4s"]
    result = launch(tmp_path, *flags, write_script(tmp_path, script))
    assert result.report()["root_cause"]["message"].startswith(f"rank 1 is stuck; rank 0 waits in {place};")
