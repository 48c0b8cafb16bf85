"""An unchanged `Trainer` script, against undisturbed runs under torchrun.

.ci/run also runs those with `any_version` in their names against the oldest transformers that we admit.
"""

import os
import shutil
import signal

import pytest
from support.launching import RunningLauncher, fault, in_turn, manifest, train, training_arguments

pytestmark = pytest.mark.hf

MANY = ["--max-restarts=20"]
BY_EPOCH = {"logging_strategy": "epoch", "eval_strategy": "epoch", "save_strategy": "epoch"}


def fit(directory, flags=(), **config):
    ours = [] if "launcher" in config else ["--preload=transformers.trainer_seq2seq"]
    return train(directory, "hf_training.py", flags=[*ours, *flags], **config)


def assert_resumes_exactly(tmp_path, faults, **config):
    reference = fit(tmp_path / "reference", launcher="torchrun", **config).succeeded()
    result = fit(tmp_path / "faulty", flags=MANY, faults=faults, **config).succeeded()

    assert result.finals() == reference.finals()
    assert result.notes("done") == reference.notes("done")
    assert "not exact" not in result.stderr and "warning:" not in result.stderr
    assert set(result.notes("attempt")) >= {len(faults)}
    return result


def test_any_version_resumes_exactly_from_faults_anywhere(tmp_path):
    faults = in_turn(
        fault("exception", 1, 1),  # after `eval_on_start`
        fault("kill", 0, 2),
        fault("exception", 1, 3, "evaluation"),
        fault("kill", 1, 5, "first_batch"),
        fault("kill", 0, 6, "save"),
        fault("kill", 1, 8, "epoch_end"),
        fault("kill", 1, 12, "evaluation"),
        fault("exception", None, 12, "save"),
        fault("exception", None, None, "best"),
        fault("exception", None, None, "train_end"),
        fault("kill", 1, None, "script"),
    )
    arguments = {"eval_on_start": True, "load_best_model_at_end": True, "save_steps": 3}
    assert_resumes_exactly(tmp_path, faults, arguments=arguments)


def test_any_version_does_the_chores_of_an_epochs_end_once(tmp_path):
    arguments = {**BY_EPOCH, "num_train_epochs": 9, "lr_scheduler_type": "reduce_lr_on_plateau", "disable_tqdm": False}
    arguments |= {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5}, "ignore_data_skip": True}
    faults = in_turn(
        fault("exception", None, 4, "epoch_end"),
        fault("kill", 1, 4, "evaluation"),
        fault("exception", 0, 6, "save"),  # of the epoch that a callback has cut short
        fault("kill", 0, 7, "first_batch"),
        fault("exception", 1, 18, "save"),  # early stopping has spoken
    )
    config = {"arguments": arguments, "stop_epoch": 6, "patience": 4, "seq2seq": True, "model_init": True}
    result = assert_resumes_exactly(tmp_path, faults, **config)
    assert result.finals()[0]["results"][0]["output"][0] == 18


def test_it_prefers_the_runs_checkpoint_to_the_one_that_the_script_names(tmp_path):
    """On several CPU ranks, transformers 4.57 cannot load its own checkpoints, under torchrun either."""
    config = {"arguments": {"logging_steps": 1, "eval_steps": 1, "save_steps": 5, "max_steps": 22}}
    fit(tmp_path / "first", launcher="torchrun", faults=[fault("exception", None, 7)], **config)
    for name in ("reference", "faulty"):
        shutil.copytree(tmp_path / "first/out", tmp_path / name / "out")
    # By the second fault most of the log history, and of the callback's list, is in the commits' appendix.
    faults = in_turn(fault("kill", 1, 7), fault("kill", 0, 20, "first_batch"), fault("exception", 0, 22))
    assert_resumes_exactly(tmp_path, faults, resume=True, **config)


def test_several_trainings_that_each_find_their_batch_size(tmp_path):
    arguments = {"auto_find_batch_size": True, "per_device_train_batch_size": 3, "num_train_epochs": 1}
    faults = in_turn(fault("kill", 1, 3), fault("exception", None, None, "script"), fault("kill", 0, 2))
    result = assert_resumes_exactly(tmp_path, faults, arguments=arguments, fits=2, calls=2)
    assert len(result.finals()[0]["results"]) == 2


def test_sigterm_saves_one_step_in_place_of_the_jit_checkpoint(tmp_path, undisturbed):
    config = {"arguments": {"enable_jit_checkpoint": True}}
    with RunningLauncher(tmp_path, training_arguments(tmp_path, "hf_training.py", slow_from=2, **config)) as job:
        job.await_output("slow")
        for pid in job.processes():
            os.kill(pid, signal.SIGTERM)
        stopped = job.wait()
    assert stopped.status == 128 + signal.SIGTERM and "in place of the JIT checkpoint" in stopped.stderr
    saved = manifest(stopped.checkpoints()[-1])
    assert saved["exact"] and 1 <= saved["step"] < 12

    result = fit(tmp_path, **config).succeeded()
    assert result.finals() == undisturbed("hf_training.py", launcher="torchrun")
    assert [done[1] for done in result.notes("done") if done[0] == "step"] == list(range(1, 13))


def test_any_version_keeps_the_epochs_whole_on_another_number_of_ranks(tmp_path):
    first = fit(tmp_path, flags=["--max-restarts=0"], faults=[fault("exception", None, 6, "first_batch")])
    assert first.status == 1
    result = fit(tmp_path, ranks=1).succeeded()

    seen = [index for rank in (0, 1) for _, batch in result.notes("samples", rank) for index in batch]
    assert sorted(seen) == sorted([*range(28)] * 3)
    # 20 samples are left of the second epoch, and a step now takes 4.
    assert [done[1] for done in result.notes("done") if done[0] == "step"] == list(range(1, 5 + 5 + 7 + 1))
    assert ["save", 17] in result.notes("done") and "now end at step 17" in result.stderr


def test_any_version_goes_back_passes_over_batches_and_trains_on_for_longer(tmp_path):
    def steps(result, earlier):
        return [batch for _, batch in result.notes("samples")[earlier:]]

    flags, config = ["--keep-every=2steps"], {"arguments": {"max_steps": 10}}
    whole = steps(fit(tmp_path, flags=flags, **config).succeeded(), 0)
    longer = fit(tmp_path, flags=flags, arguments={"max_steps": 12}).succeeded()
    whole += steps(longer, len(whole))
    assert len(whole) == 21 and len({index for batch in whole[14:] for index in batch}) == 14

    result = fit(tmp_path, flags=[*flags, "--resume-from=2", "--skip-batches=4"], **config).succeeded()
    assert "passed over 4 batches of the training data, from epoch 0, index 4 to epoch 1, index 0" in result.stderr
    assert steps(result, 21)[:13] == whole[8:]
    assert result.finals()[0]["results"][0]["output"][0] == 10


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"moved": "_load_scaler"}, "lacks something private that safelaunch relies on (_load_scaler)"),
        ({"flags": ["--no-transformers"]}, None),
    ],
)
def test_an_unprotected_trainer_runs_as_it_is(tmp_path, undisturbed, config, said):
    result = fit(tmp_path, **config).succeeded()
    assert result.finals() == undisturbed("hf_training.py", launcher="torchrun")
    assert not result.checkpoints()
    assert result.stderr.count(said) == 1 if said else "warning:" not in result.stderr
