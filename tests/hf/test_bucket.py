"""An unchanged `Trainer` script whose run is in a bucket, on a new machine with an empty disk."""

import os

import pytest
from support.launching import fault, launch, train
from support.lost_machine import train_until_lost

from .test_trainer_export import TRAINING_STATE, assert_has_trained_weights, load

pytestmark = pytest.mark.hf


def test_it_resumes_exactly_in_the_same_tracker_run(tmp_path, bucket, undisturbed):
    config = {"arguments": {"report_to": ["tensorboard"]}}
    train_until_lost(tmp_path, bucket.url, "hf_training.py", 5, faults=[fault("kill", 0, 2)], **config)
    flags = [f"--run-dir={bucket.url}", "--strict-resume"]
    result = train(tmp_path, "hf_training.py", flags=flags, resume=True, **config).succeeded()

    assert result.finals() == undisturbed("hf_training.py", launcher="torchrun", **config)
    assert result.notes("samples")[0][0] == 5
    (folder,) = (tmp_path / "out/runs").iterdir()
    assert f"TensorBoard's folder {folder} was not on this machine" in result.stderr
    assert result.stderr.count("warning:") == 1, result
    assert any(name.startswith("transformers/sent-") for name in bucket.names())


def test_a_best_model_that_went_with_the_disk_is_never_passed_over_in_silence(tmp_path, bucket):
    """The first evaluation has the lowest loss, and so stays the best."""
    arguments = {"load_best_model_at_end": True, "save_steps": 3, "save_total_limit": 1}
    train_until_lost(tmp_path, bucket.url, "hf_training.py", 11, arguments=arguments)
    flags = [f"--run-dir={bucket.url}"]
    strict = train(tmp_path, "hf_training.py", flags=[*flags, "--strict-resume"], arguments=arguments)
    assert strict.status == 2 and "load_best_model_at_end has nothing to load" in strict.stderr, strict
    result = train(tmp_path, "hf_training.py", flags=flags, arguments=arguments).succeeded()
    assert "is missing, so train() ends with the last step's weights" in result.stderr
    assert [final["results"][0]["best"][2] for final in result.finals()] == [None, None]


def test_exports_from_the_url_load_also_for_a_fork(tmp_path, bucket):
    cases = [{"arguments": {"max_steps": 3}}, {"adapter": "lora", "arguments": {"max_steps": 3}}]
    train(tmp_path / "a", "hf_tuning.py", flags=[f"--run-dir={bucket.url}"], cases=cases).succeeded()
    first = min(name for name in bucket.names("checkpoints") if name.endswith("manifest.json"))
    sources = f"{bucket.url}/{os.path.dirname(first)}", bucket.url
    for number, (case, source) in enumerate(zip(cases, sources, strict=True)):
        assert "warning" not in launch(tmp_path, "export", source, f"out-{number}").succeeded().stderr
        assert set(os.listdir(tmp_path / f"out-{number}")) > TRAINING_STATE
        assert_has_trained_weights(load(tmp_path / f"out-{number}", case), tmp_path / "a", number)

    fork = train(tmp_path / "b", "hf_tuning.py", flags=[f"--resume-from={bucket.url}"], cases=cases).succeeded()
    launch(tmp_path, "export", fork.checkpoints()[0], "forked", "--model-only").succeeded()
    assert_has_trained_weights(load(tmp_path / "forked", cases[0]), tmp_path / "a")
