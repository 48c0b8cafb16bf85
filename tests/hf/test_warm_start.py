"""The template imports what a Hugging Face script names, and a fork of it is as good as a fresh process."""

import json
import os

import pytest
from support.launching import RunningLauncher, launch, write_script

pytestmark = [pytest.mark.hf, pytest.mark.fresh]

SCRIPT = """
    import json, os, re, sys
    before = set(sys.modules)
    import transformers
    from accelerate import PartialState
    from datasets.fingerprint import generate_random_fingerprint
    from peft import LoraConfig
    from trl import SFTTrainer
    transformers.Seq2SeqTrainer
    imported = sorted(set(sys.modules) - before)
    from transformers import conversion_mapping
    patterns = len(re._cache)
    assert conversion_mapping._checkpoint_conversion_mapping_cache is None
    conversion_mapping.get_checkpoint_conversion_mapping("gpt2")
    assert len(re._cache) == patterns > 1000, "the template has not compiled the patterns of from_pretrained"
    state = PartialState(cpu=True)
    os.write(1, (json.dumps([state.process_index, imported, generate_random_fingerprint()]) + "\\n").encode())
    state.wait_for_everyone()
    assert state.is_main_process or os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
"""


def test_no_attempt_imports_anything_and_each_worker_has_its_own_rank_and_cache_names(tmp_path):
    result = launch(tmp_path, "--nproc-per-node=2", "--max-restarts=1", write_script(tmp_path, SCRIPT)).succeeded()
    lines = [line for line in result.stdout.splitlines() if "Setting accelerator" not in line]  # DeepSpeed's greeting
    ranks, imported, fingerprints = zip(*map(json.loads, lines), strict=True)
    assert sorted(ranks) == [0, 0, 1, 1] and "cold" not in result.stderr
    assert imported == ([], [], [], [])
    assert len(set(fingerprints)) == 4


PRETRAINED = """
    import json, os, sys
    import torch, transformers
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ran, name = set(), "distilbert/distilgpt2"
    sys.addaudithook(lambda event, args: event == "exec" and ran.add(getattr(args[0], "co_filename", "")))
    before = set(sys.modules)
    torch.manual_seed(0)
    model, words = AutoModelForCausalLM.from_pretrained(name).train(), AutoTokenizer.from_pretrained(name)
    tokens = words("a warm start", return_tensors="pt").input_ids
    imported = {name: vars(sys.modules[name]).get("__file__") for name in sorted(sys.modules.keys() - before)}
    replaced = sys.modules["transformers"] is not transformers  # by an import, which has to be repeated
    loss = model(tokens, labels=tokens).loss.item()
    facts = list(imported), replaced, loss, [name for name, file in imported.items() if file in ran]
    with open(f"facts-{os.environ['TORCHELASTIC_RESTART_COUNT']}", "w") as file:
        json.dump(facts, file)
    torch.optim.SGD([torch.zeros(1)]).step()
    print("trained")
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise ValueError(open("orders").read())
"""


def test_the_imports_of_from_pretrained_are_learned_and_give_the_same_model(tmp_path):
    from huggingface_hub import snapshot_download

    # Or the first attempt alone might import what a download needs.
    snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    os.mkfifo(tmp_path / "orders")
    arguments = "--max-restarts=1", "--run-dir=run", write_script(tmp_path, PRETRAINED)
    with RunningLauncher(tmp_path, arguments, env={"SAFELAUNCH_LEARN_AFTER": "0", "HF_HUB_OFFLINE": "1"}) as job:
        job.await_output("trained")
        job.await_event("template_learned")
        (tmp_path / "orders").write_text("planted")
        job.wait().succeeded()
    (*fresh, ran), (*forked, ran_again) = (json.loads((tmp_path / f"facts-{n}").read_text()) for n in range(2))
    assert forked == fresh and len(ran) > 300
    assert not ran_again, next(tmp_path.glob("run/events/*")).read_text()
