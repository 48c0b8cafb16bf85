"""A resume checks itself against what the step after the saved commit had seen."""

from support.launching import launch, manifest, write_script

FORGETFUL = """
    import os, signal, sys
    import torch
    from safelaunch.handlers import protect
    model, data = torch.nn.Linear(1, 1), iter(torch.arange(9.0)[:, None])  # the place in the data is not protected
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    guard = protect(model=model, optimizer=optimizer)
    for step in range(guard.step, 6):
        loss = model(next(data))
        if step == 3 and not guard.resumed:
            os.kill(os.getpid(), signal.SIGKILL) if sys.argv[1] == "kill" else 1 / 0
        loss.backward(); optimizer.step(); guard.commit()
"""


def test_a_mismatch_is_said_and_reported_also_after_a_periodic_checkpoint(tmp_path):
    script = write_script(tmp_path, FORGETFUL)
    result = launch(tmp_path, "--run-dir=run", "--checkpoint-every=2steps", script, "kill").succeeded()
    said = "step 3 on rank 0 got other values in input 0 (float32 [1])"
    assert result.stderr.count(f"the resume is not exact: {said}") == 1
    recovery = result.report()["recovery"]
    assert (recovery["exact"], recovery["check"], recovery["notes"][-1]) == (False, "differed", said)
    assert f"not exact: {said}" in (result.run_dir / "failures/attempt-0/report.txt").read_text()


def test_strict_resume_stops_before_any_update(tmp_path):
    result = launch(tmp_path, "--run-dir=run", "--strict-resume", write_script(tmp_path, FORGETFUL), "raise")
    assert result.status == 2
    assert "error: the resume is not exact, and --strict-resume is on: step 4 on rank 0" in result.stderr
    assert [manifest(folder)["step"] for folder in result.checkpoints()] == [3]
