"""The crash tests of a folder, word for word, with the run in a bucket."""

import pytest
from support.bucket_runs import redirect

from . import test_calls, test_drain, test_rescue, test_resume, test_sharded, test_write_behind

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]

CRASHES = {
    "exception": (test_resume.test_faults_on_any_rank_and_batch_resume_exactly, "exception", 2),
    "SIGKILL": (test_resume.test_faults_on_any_rank_and_batch_resume_exactly, "kill", 2),
    "mid-update": (test_rescue.test_with_every_rank_dirty_the_run_goes_back,),
    "not finite": (test_rescue.test_weights_that_are_not_finite_are_not_saved,),
    "damage": (test_rescue.test_a_damaged_checkpoint_is_skipped_and_the_last_one_stops_the_job,),
    "signals": (test_drain.test_signals_at_seeded_moments, "fsdp2"),
    "short memory": (
        test_write_behind.test_where_memory_is_short_a_rescue_is_written_first,
        "off",
        "memory has no room for rescues",
    ),
    "FSDP2": (test_sharded.test_an_exception_loses_no_step_and_a_lost_shard_only_those_since_the_snapshot, "fsdp2"),
}


@pytest.fixture
def in_bucket(monkeypatch, bucket):
    redirect(monkeypatch, bucket)


@pytest.mark.parametrize("crash", CRASHES)
def test_the_run_ends_as_an_undisturbed_one(tmp_path, undisturbed, in_bucket, crash):
    test, *arguments = CRASHES[crash]
    test(tmp_path, undisturbed, *arguments)


def test_resharding(tmp_path, in_bucket):
    test_sharded.test_saved_on_four_ranks_and_loaded_on_three_and_one(tmp_path, "fsdp2")


def test_several_calls_of_protect(tmp_path, in_bucket):
    test_calls.test_skipped_folds_keep_their_own_state_and_their_failures_are_not_the_same(tmp_path)
