"""An unchanged `Trainer` under both FSDPs. The script lifts Accelerate's rule that keeps FSDP off CPUs."""

import pytest
from support.launching import fault

from .test_trainer_streams import assert_resumes_exactly

pytestmark = pytest.mark.hf

SHARDED = {"fsdp": "full_shard auto_wrap", "eval_strategy": "steps", "eval_steps": 3}
# The highest loss counts as best. Whether Trainer takes its newest sharded checkpoint for the best is a race.
SAVES = {"save_strategy": "steps", "save_steps": 3, "load_best_model_at_end": True, "greater_is_better": True}
CASES = [
    {**SHARDED, "fsdp_config": {"version": 1, "sync_module_states": False}},
    {**SHARDED, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}, **SAVES},
    {**SHARDED, "fsdp_config": {"version": 2}, "lora": True, "data": "stream"},
]


def test_both_fsdps_and_lora_on_a_stream_go_on_bit_for_bit(tmp_path):
    faults = [
        fault("exception", 0, 3, "evaluation"),
        fault("kill", 1, 8),  # its shards go with it, so the job goes back to the snapshot of step 6
        fault("exception", 1, 103, "evaluation"),
        fault("exception", None, 104, "epoch_end"),
        fault("kill", 0, 107, "first_batch"),
        fault("exception", 1, 206),
    ]
    result, _ = assert_resumes_exactly(tmp_path, CASES, faults, ["--snapshot-every=3steps"])
    steps = [[step for case, step in result.notes("done") if case == number] for number in range(len(CASES))]
    assert steps == [[1, 2, 3, 4, 5, 6, 7, 7, 8, 9], [*range(1, 10)], [*range(1, 10)]]
