"""An unchanged Lightning script whose run is in a bucket, on a new machine with an empty disk."""

import pytest
import torch
from support.launching import fault, launch, train
from support.lost_machine import train_until_lost

pytestmark = pytest.mark.slow


def test_it_resumes_exactly_in_the_same_version_and_exports(tmp_path, bucket, undisturbed):
    machine, flags = tmp_path / "machine", [f"--run-dir={bucket.url}", "--strict-resume"]
    (machine / "lightning_logs/version_6").mkdir(parents=True)
    train_until_lost(machine, bucket.url, "lit.py", 7, faults=[fault("kill", 0, 3)])
    result = train(machine, "lit.py", flags=flags, ckpt_path="on-the-lost-disk.ckpt").succeeded()

    assert result.finals() == undisturbed("lit.py", launcher="torchrun")
    assert result.notes("step") == list(range(7, 17))
    assert [path.name for path in (machine / "lightning_logs").iterdir()] == ["version_7"]
    assert "version_7 was not on this machine" in result.stderr
    assert "epoch=0-step=4.ckpt, is not on this machine" in result.stderr

    exported = launch(tmp_path, "export", bucket.url, "out.ckpt").succeeded()
    file = torch.load(tmp_path / "out.ckpt", weights_only=True)
    assert (file["global_step"], file["hyper_parameters"]) == (16, {"width": 16}) and "warning" not in exported.stderr


def test_the_file_asked_for_on_exception_has_the_hyperparameters(tmp_path, bucket):
    flags = [f"--run-dir={bucket.url}", "--max-restarts=0"]
    assert train(tmp_path, "lit.py", flags=flags, faults=[fault("kill", 1, 3)], on_exception=True).status == 1
    file = torch.load(tmp_path / "on_exception.ckpt", weights_only=True)
    assert (file["global_step"], file["hyper_parameters"]) == (2, {"width": 16})
