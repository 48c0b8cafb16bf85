"""An export of a Trainer's run loads with `from_pretrained`, and a Trainer under torchrun resumes it."""

import json
import os
import shutil

import pytest
import torch
from support.launching import fault, launch, manifest, train

pytestmark = pytest.mark.hf

TRAINING_STATE = {"optimizer.pt", "scheduler.pt", "rng_state_0.pth", "rng_state_1.pth", "trainer_state.json"}


def export(directory, *arguments):
    return launch(directory, "export", *arguments)


def assert_has_trained_weights(model, directory, number=0):
    trained, loaded = torch.load(directory / f"trained-{number}.pt"), model.state_dict()
    assert trained
    for name, value in trained.items():
        assert torch.equal(loaded[name], value), name


def load(folder, case):
    import peft
    import transformers

    assert transformers.AutoTokenizer.from_pretrained(folder)("a c")["input_ids"] == [2, 4]
    if "adapter" in case:
        shape = {"vocab_size": 16, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
        return peft.PeftModel.from_pretrained(transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape)), folder)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert model.generation_config.max_new_tokens == 7
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == ("family" not in case)
    return model


def assert_exports_load_and_resume(directory, cases, resumable=None, **arguments):
    cases = [case | {"arguments": {"max_steps": 7, "logging_steps": 2, **arguments}} for case in cases]
    ours = train(directory, "hf_tuning.py", flags=["--keep-every=4steps"], cases=cases).succeeded()
    assert "cannot be" not in ours.stderr, ours
    saved = {(manifest(folder)["call"], manifest(folder)["step"]): folder for folder in ours.checkpoints()}
    for number, case in enumerate(cases):
        case["resume"] = str(directory / f"middle-{number}")
        export(directory, saved[number, 7], f"model-{number}", "--model-only").succeeded()
        assert "warning" not in export(directory, saved[number, 4], case["resume"]).succeeded().stderr
        assert_has_trained_weights(load(directory / f"model-{number}", case), directory, number)

    cases = cases[:resumable]
    stock = train(directory / "stock", "hf_tuning.py", launcher="torchrun", cases=cases).succeeded()
    for case, resumed, whole in zip(cases, stock.finals()[0], ours.finals()[0][:resumable], strict=True):
        assert resumed["weights"] == whole["weights"], case
        # The checkpoint of step 4 comes before that step's log, so a Trainer that began anew would have one row more.
        assert resumed["logs"][:-1] == [row for row in whole["logs"][:-1] if row["step"] != 4], case


def test_any_version_exports_load_and_resume(tmp_path):
    cases = [{}, {"family": "mixtral"}, {"adapter": "lora"}, {"adapter": "prompt"}]
    assert_exports_load_and_resume(tmp_path, cases)
    for number in range(len(cases)):
        middle, model, own = (
            set(os.listdir(tmp_path / name.format(number))) for name in ("middle-{}", "model-{}", "out-{}/checkpoint-7")
        )
        assert middle == model | TRAINING_STATE == own - {"README.md"}


@pytest.mark.parametrize("version", [2, 1])
def test_exports_load_and_resume_under_fsdp(tmp_path, version):
    full = {"version": version, **({"sync_module_states": False} if version == 1 else {})}
    other = full | ({"use_orig_params": False} if version == 1 else {"state_dict_type": "SHARDED_STATE_DICT"})
    cases = [{"fsdp": fsdp, **adapter} for adapter in ({}, {"adapter": "lora"}) for fsdp in (full, other)]
    # To load an adapter PEFT asks for the full state dict, at which the first FSDP crashes on a CPU.
    assert_exports_load_and_resume(tmp_path, cases, 2 if version == 1 else None, save_strategy="no")


def test_lora_on_distilgpt2_through_a_failure_a_resize_and_an_export(tmp_path):
    import peft
    import transformers

    name, arguments = "distilbert/distilgpt2", {"max_steps": 6, "save_strategy": "no"}
    config = {"pretrained": name, "adapter": "lora", "arguments": arguments}
    # The rescue is the first checkpoint. If it overtook the writing of another, each would have its own base model.
    flags = ["--keep-checkpoints=9", "--max-restarts=0"]
    failed = train(tmp_path, "hf_tuning.py", flags=flags, faults=[fault("kill", 1, 4, "window")], **config)
    assert failed.status == 1
    assert manifest(failed.checkpoints()[-1])["step"] == 3
    arguments["per_device_train_batch_size"] = 4
    flags.append("--checkpoint-every=2steps")
    ours = train(tmp_path, "hf_tuning.py", ranks=1, flags=flags, **config).succeeded()
    assert "resumed at step 3" in ours.stderr
    logs = ours.notes("final")[-1][0]["logs"]
    assert [row["step"] for row in logs] == [3, 6, 6] and logs[1]["loss"] < logs[0]["loss"]

    assert {manifest(folder)["world_size"] for folder in ours.checkpoints()} == {1, 2}
    files = {path.stat().st_ino: path.stat().st_size for path in ours.run_dir.glob("checkpoints/*/*")}
    base = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert 1 < sum(files.values()) / (4 * base.num_parameters()) < 1.05

    assert "repeats or leaves out some samples" in export(tmp_path, "run", "adapter").succeeded().stderr
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == name
    assert_has_trained_weights(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter").pad_token == "<|endoftext|>"


def test_each_checkpoint_exports_with_the_settings_that_it_was_trained_with(tmp_path):
    def alpha(*arguments):
        export(tmp_path, *arguments, "exported").succeeded()
        found = json.loads((tmp_path / "exported/adapter_config.json").read_text())["lora_alpha"]
        shutil.rmtree(tmp_path / "exported")
        return found

    options = {"ranks": 1, "flags": ["--keep-every=2steps"], "adapter": "lora"}
    train(tmp_path, "hf_tuning.py", arguments={"max_steps": 2}, **options).succeeded()
    faults = [fault("exception", 0, 4, "window")]
    ours = train(tmp_path, "hf_tuning.py", arguments={"max_steps": 4}, alpha=2, faults=faults, **options).succeeded()
    assert "resumed at step 2" in ours.stderr and "resumed at step 3" in ours.stderr
    assert len(list(ours.run_dir.glob("transformers/train-*"))) == 2  # the restart has written none
    source = ours.checkpoints()[0]
    assert [alpha(source), alpha("run")] == [8, 2]

    (tmp_path / "idle.py").write_text("raise SystemExit(3)")
    assert launch(tmp_path, "--run-dir=fork", f"--resume-from={source}", "idle.py").status != 0
    assert alpha("fork") == 8

    shutil.copytree(source, tmp_path / "copy")
    assert "no configuration" in export(tmp_path, "copy", "bare").succeeded().stderr
    assert (tmp_path / "bare/optimizer.pt").exists()
    export(tmp_path, "run", "weights.pt", "--model-only").succeeded()
    assert "base_model.model.lm_head.weight" in torch.load(tmp_path / "weights.pt")

    layout = ours.run_dir / "transformers/train-0-1/safelaunch-layout.json"
    layout.write_text(json.dumps({**json.loads(layout.read_text()), "adapters": {".": {"prompt_embeddings": None}}}))
    refused = export(tmp_path, "run", "place/refused")
    assert refused.status == 2 and "PEFT computes prompt_embeddings" in refused.stderr
    assert os.listdir(tmp_path / "place") == []
