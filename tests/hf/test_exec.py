"""The libraries' own launchers under `safelaunch exec`."""

import json
import os
import signal
from pathlib import Path

import pytest
from support.launching import BIN, ROOT, RunningLauncher, free_port, launch, manifest, write_script

pytestmark = pytest.mark.hf

TOKENS = ["<unk>", "<eos>", *"abcdefgh"]


def variables(directory):
    return {"PATH": f"{BIN}:{os.environ['PATH']}", "HF_HOME": str(directory / "home"), "HF_HUB_OFFLINE": "1"}


def test_accelerate_launch_restarts_and_resumes_though_it_asks_for_no_restarts(tmp_path):
    script = f"""
        export PYTHONPATH=.
        accelerate launch --multi_gpu --num_processes 2 --main_process_port {free_port()} \\
            {ROOT}/examples/trainer_train.py --steps 6 --fail-at 4
    """
    command = "bash", write_script(tmp_path, script, "job.sh")
    result = launch(tmp_path, "exec", "--run-dir=run", "--", *command, env=variables(tmp_path)).succeeded()
    assert "resumed at step 3" in result.stderr and "not exact" not in result.stderr and "cold" not in result.stderr
    assert json.loads((tmp_path / "trainer-output/checkpoint-6/trainer_state.json").read_text())["global_step"] == 6


def write_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({token: number for number, token in enumerate(TOKENS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", pad_token="<unk>").save_pretrained(folder)
    shape = {"vocab_size": len(TOKENS), "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
    GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=1, eos_token_id=1)).save_pretrained(folder)


def a_worker(job):
    """Workers are forks of the template, and have its command line."""
    forks = {pid for pid in job.processes() if b"startup.template" in Path(f"/proc/{pid}/cmdline").read_bytes()}
    parents = {pid: int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]) for pid in forks}
    return next(pid for pid in forks if parents[pid] in forks)


def test_trl_sft_resumes_after_a_kill_and_saves_on_sigterm(tmp_path):
    write_model(tmp_path / "model")
    rows = (json.dumps({"text": " ".join(TOKENS[2 + n % 4 :])}) for n in range(32))
    write_script(tmp_path, "\n".join(rows), "data/train.jsonl")
    settings = (
        "--nproc_per_node 2 --model_name_or_path model --dataset_name data --output_dir out --max_steps 1000000 "
        "--use_cpu --bf16 false --per_device_train_batch_size 2 --report_to none --logging_steps 3 --use_peft"
    )
    arguments = "exec", "--run-dir=run", "--local-addr=127.0.0.1", "--", "trl", "sft", *settings.split()
    with RunningLauncher(tmp_path, arguments, env=variables(tmp_path)) as job:
        job.await_output("'loss'")
        os.kill(a_worker(job), signal.SIGKILL)
        job.await_event("resumed")
        job.process.terminate()
        result = job.wait()
        assert not job.processes()
    assert result.status == 143 and "no finished step lost" in result.stderr and "cold" not in result.stderr, result
    assert result.report()["root_cause"]["kind"] == "signal" and manifest(result.checkpoints()[-1])["step"] >= 3
