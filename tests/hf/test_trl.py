"""TRL's trainers and PEFT's models end as under torchrun, weights and logs, through an exception and a SIGKILL."""

import pytest
from support.launching import fault, in_turn, manifest, train

pytestmark = pytest.mark.hf

SHORT = {"max_steps": 6, "eval_strategy": "steps", "eval_steps": 4, "save_strategy": "no"}
SFT = {"kind": "sft", "adapter": "lora", "arguments": SHORT}
SYNCED_DPO = {"kind": "dpo", "arguments": SHORT | {"sync_ref_model": True, "ref_model_sync_steps": 2}}
LORA_DPO = {"kind": "dpo", "adapter": "lora", "arguments": SHORT}


def steps_lost(tmp_path, cases, faults, flags=(), warning=None):
    stock = train(tmp_path / "stock", "hf_tuning.py", launcher="torchrun", cases=cases).succeeded()
    flags = ["--max-restarts=9", *flags]
    ours = train(tmp_path / "ours", "hf_tuning.py", flags=flags, faults=in_turn(*faults), cases=cases).succeeded()
    assert all("num_tokens" in result["logs"][0] for result in stock.finals()[0])
    assert ours.finals() == stock.finals()
    warnings = [line for line in ours.stderr.splitlines() if "exact" in line or "cannot be" in line]
    assert [str(warning) in line for line in warnings] == ([True] if warning else []), ours
    return [ours.report(attempt)["recovery"]["steps_lost"] for attempt in range(len(faults))]


def test_sft_and_dpo_end_as_under_torchrun(tmp_path):
    precomputed = LORA_DPO | {"arguments": SHORT | {"precompute_ref_log_probs": True}}
    faults = [
        fault("exception", 0, 3, "window"),
        fault("kill", 1, 4, "evaluation"),
        fault("kill", 0, 105, "window"),
        fault("exception", 1, 204, "evaluation"),
    ]
    assert steps_lost(tmp_path, [SFT, SYNCED_DPO, precomputed], faults) == [0, 0, 0, 0]


@pytest.mark.parametrize("fsdp", [{"version": 2}, {"version": 1, "sync_module_states": False}], ids=["FSDP2", "FSDP1"])
def test_sft_and_dpo_end_as_under_torchrun_with_fsdp(tmp_path, fsdp):
    cases, warning = [SFT, SYNCED_DPO], None
    if fsdp["version"] == 1:  # no fault is planted in the case that is warned of
        cases, warning = [SFT, {"kind": "dpo", "arguments": SHORT}, SYNCED_DPO], "under the first FSDP the reference"
    cases = [case | {"fsdp": fsdp} for case in cases]
    faults = [
        fault("exception", 0, 3, "window"),
        fault("kill", 1, 104, "window"),
        fault("exception", 1, 104, "evaluation"),
    ]
    # A killed rank takes its shards along, so that job goes back to a snapshot.
    assert steps_lost(tmp_path, cases, faults, ["--snapshot-every=2steps"], warning) == [0, 1, 0]


def test_grpo_is_warned_of_once_and_never_called_exact(tmp_path):
    faults = [fault("exception", 1, 3, "window")]
    options = {"kind": "grpo", "arguments": {"max_steps": 4}, "faults": faults}
    ours = train(tmp_path, "hf_tuning.py", flags=["--max-restarts=1"], **options).succeeded()
    warning = "a resume will not be exact: GRPOTrainer keeps generated completions"
    assert ours.stderr.count(warning) == 1
    assert ours.stderr.index(warning) < ours.stderr.index("planted")
    assert {manifest(folder)["exact"] for folder in ours.checkpoints()} == {False}
