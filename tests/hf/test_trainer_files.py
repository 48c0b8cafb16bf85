"""What a protected Trainer leaves in its output folder and with its trackers, through faults."""

import json
import os
import struct
from types import SimpleNamespace

import pytest
from support.launching import fault, in_turn, train, training_arguments
from support.slow_storage import launch_with_stall

pytestmark = pytest.mark.hf

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
BEST = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}


def tune(directory, flags=("--max-restarts=9",), **options):
    env = {**OFFLINE, **{f"WANDB_{name}_DIR": str(directory / "home") for name in ("CACHE", "CONFIG", "DATA")}}
    return train(directory, "hf_tuning.py", flags=flags, env=env, **options).succeeded()


def test_any_version_leaves_no_part_of_a_checkpoint_whatever_fails_in_a_save(tmp_path):
    arguments = {**BEST, "save_total_limit": 2}
    stock = tune(tmp_path / "stock", (), launcher="torchrun", arguments=arguments)
    faults = in_turn(
        fault("kill", 0, 2, "optimizer"),
        fault("kill", 1, 4, "rng_state"),
        fault("exception", 0, 4, "scheduler"),
        fault("kill", 0, 6, "rotation"),
        fault("kill", None, 10, "rng_state"),
    )
    ours = tune(
        tmp_path / "ours", ["--max-restarts=9", "--checkpoint-every=1steps"], arguments=arguments, faults=faults
    )
    found = ours.notes("found")
    whole = sorted(os.listdir(stock.directory / "out-0/checkpoint-12"))
    assert len(found) == len(faults) + 1
    assert found[1] == {} and list(found[2]) == ["checkpoint-2"] and found[-1]
    assert all(files == whole for seen in found for files in seen.values())
    assert sorted(os.listdir(ours.directory / "out-0")) == sorted(os.listdir(stock.directory / "out-0"))
    saves = {step: (best, files) for step, best, files in ours.notes("saved", rank=1)}
    assert saves == {step: (best, whole) for step, best, _ in stock.notes("saved", rank=1)}
    states = [
        json.loads((run.directory / "out-0/checkpoint-12/trainer_state.json").read_text()) for run in (stock, ours)
    ]
    assert states[1]["best_model_checkpoint"] == states[0]["best_model_checkpoint"] is not None
    assert ours.finals() == stock.finals()


def tensorboard_rows(folder):
    from tensorboardX.proto.event_pb2 import Event

    for path in sorted(folder.iterdir(), key=os.path.getmtime):
        data, position = path.read_bytes(), 0
        while position < len(data):
            (length,) = struct.unpack_from("<Q", data, position)
            event = Event.FromString(data[position + 12 : position + 12 + length])
            yield from ((value.tag, event.step) for value in event.summary.value)
            position += length + 16


def wandb_steps(path):
    """The steps of the losses in a run's file: blocks of 32 KiB, with records that may span them."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, record = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        length, part = struct.unpack_from("<HB", data, position + 4)
        record += data[position + 7 : position + 7 + length]
        position += 7 + length
        position += -position % 32768 if -position % 32768 < 7 else 0
        if part in (1, 4):
            row = {item.key or item.nested_key[0]: item.value_json for item in Record.FromString(record).history.item}
            yield from [int(row["train/global_step"])] if "train/loss" in row else []
            record = b""


@pytest.mark.parametrize("own_wandb", [False, True])
def test_the_trackers_go_on_with_their_runs_and_get_each_row_once(tmp_path, own_wandb):
    faults = in_turn(fault("exception", 0, 6, "logged"), fault("kill", 1, 9, "logged"))
    tune(tmp_path, arguments={"report_to": ["tensorboard", "wandb"]}, faults=faults, own_wandb=own_wandb)
    (folder,) = (tmp_path / "out-0/runs").iterdir()
    rows = list(tensorboard_rows(folder))
    assert len(rows) == len(set(rows)) + 1 and rows.count(("train/epoch", 12)) == 2  # the summary has the epoch too
    assert [step for tag, step in rows if tag == "train/loss"] == [3, 6, 9, 12]
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in files}) == 1 < len(files)
    assert [step for path in files for step in wandb_steps(path)] == [3, 6, 9, 12]


def test_a_restart_and_its_tracker_need_no_storage(tmp_path):
    faults = [
        fault("announce", 0, 1, "window"),
        fault("wait", None, 2, "window"),
        fault("exception", 0, 6, "logged"),
        fault("announce", 0, 10, "window", attempt=1),
    ]
    arguments = training_arguments(tmp_path, "hf_tuning.py", arguments={"report_to": ["tensorboard"]}, faults=faults)
    assert "resumed at step" in launch_with_stall(tmp_path, arguments).succeeded().stderr
    (folder,), (sent,) = (tmp_path / "out-0/runs").iterdir(), tmp_path.glob("run/transformers/sent-*")
    assert [step for tag, step in tensorboard_rows(folder) if tag == "train/loss"] == [3, 6, 9, 12]
    assert len(sent.read_text().split()) == 5  # with the summary
    assert len(list(tmp_path.glob("run/transformers/train-*"))) == 1


def test_settings_that_change_in_a_restart_do_not_describe_the_rescue_that_is_still_in_memory(tmp_path, monkeypatch):
    import torch
    import transformers  # noqa: F401 (the adapter looks it up)

    from safelaunch.handlers.control import link, run_files
    from safelaunch.handlers.integrations.transformers import model_files
    from safelaunch.reader import only_folders

    trainer = SimpleNamespace(processing_class=None, data_collator=None, is_fsdp_enabled=False, args={})
    trainer.is_world_process_zero, trainer.state = lambda: True, SimpleNamespace(stateful_callbacks={})
    rescue, later = "step-000000003-a0n1x000000", "step-000000004-a1n1x000000"
    for resume, trainer.model in (((), torch.nn.Identity()), ((rescue,), torch.nn.ReLU())):
        agent = SimpleNamespace(welcome=SimpleNamespace(resume=resume, notes={}), send=lambda message: None)
        monkeypatch.setattr(link, "current", lambda agent=agent: agent)
        monkeypatch.setattr(run_files, "_noted", {})
        model_files.keep(trainer, tmp_path, 0)
    manifest = SimpleNamespace(call=0, forked_from=None)
    folders = (tmp_path / "checkpoints" / name for name in (rescue, later))
    readers = (SimpleNamespace(folder=folder, manifest=manifest, storages=only_folders) for folder in folders)
    assert [model_files.find(SimpleNamespace(reader=reader)).name for reader in readers] == ["train-0-0", "train-0-1"]


@pytest.mark.parametrize(
    ("arguments", "variables", "resumes"),
    [
        ({}, {}, True),
        ({"resume": "allow"}, {}, True),
        ({"resume": "never"}, {}, False),
        ({"id": "mine"}, {}, False),
        ({}, {"WANDB_RUN_ID": "mine"}, False),
        ({}, {"SAFELAUNCH_RUN_DIR": None}, False),
    ],
)
def test_a_run_that_the_script_chooses_is_left_alone(tmp_path, monkeypatch, arguments, variables, resumes):
    import transformers  # noqa: F401 (without it the patch stands back)

    from safelaunch.handlers.integrations.transformers import trackers, trackers_adapter

    monkeypatch.setenv("SAFELAUNCH_RUN_DIR", str(tmp_path))
    (tmp_path / "transformers").mkdir()
    trackers.TrackerPlaces().remember("WandbCallback", 0, "earlier", init=0, name="")
    for name, value in variables.items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
    for name, value in {"_places": trackers.TrackerPlaces, "_inits": iter([0]), "_script_runs": {}}.items():
        monkeypatch.setattr(trackers_adapter, name, value)
    given = trackers_adapter._wandb_init(dict, **arguments)
    assert given == ({"id": "earlier", "resume": "allow"} if resumes else arguments)


def test_a_tracker_whose_run_cannot_go_on_is_named(tmp_path, monkeypatch):
    from safelaunch.handlers.integrations.transformers import trackers_adapter

    class CometCallback:
        def on_train_begin(self):
            return "begun"

    said = []
    monkeypatch.setenv("SAFELAUNCH_RUN_DIR", str(tmp_path))
    monkeypatch.setattr(trackers_adapter, "remark", said.append)
    monkeypatch.setattr(trackers_adapter, "_call", None)
    trackers_adapter._patch_callbacks(SimpleNamespace(CometCallback=CometCallback))
    assert CometCallback().on_train_begin() == "begun" and not said  # of a Trainer that is not protected
    trackers_adapter.begin(0)
    assert CometCallback().on_train_begin() == "begun"
    assert len(said) == 1 and "Comet starts a new run" in said[0]
