"""A saved call of `protect`, or a fit, goes back only to the same call."""

import pytest
from support.launching import launch, write_script

SKIPPING = """
    import os, sys
    from safelaunch.handlers import protect

    def fail_once(*place):
        if not os.path.exists(marker := f"failed{place}"):
            open(marker, "w").close()
            raise ValueError("planted")

    protect(never={})  # a call that commits nothing
    for fold in range(4):
        if os.path.exists(f"done{fold}"):
            continue
        state = {"sum": 0}
        guard = protect(state=state)
        for step in range(guard.step, 3):
            if step == 2 or (fold, step) == (1, 0):
                fail_once(fold, step)
            state["sum"] += 10**fold
            guard.commit()
        print(fold, state["sum"])
        open(f"done{fold}", "w").close()
        if fold == 2:
            fail_once("between")
"""


def test_skipped_folds_keep_their_own_state_and_their_failures_are_not_the_same(tmp_path):
    result = launch(tmp_path, "--run-dir=run", "--max-restarts=9", write_script(tmp_path, SKIPPING)).succeeded()
    assert result.stdout.splitlines() == ["0 3", "1 30", "2 300", "3 3000"]
    assert [result.report(attempt)["root_cause"]["step"] for attempt in range(6)] == [3, 1, 3, 3, None, 3]


@pytest.mark.slow
def test_calls_that_cannot_be_told_apart_are_refused_until_they_are_named(tmp_path):
    text = """
        import os, sys
        from safelaunch.handlers import protect

        def train():
            name = [f"call-{len(done) + 1}"] if sys.argv[1:] else []
            guard = protect(*name, state={})
            for step in range(guard.step, 3):
                assert (len(done), step, guard.resumed) != (1, 2, False)
                guard.commit()
                print(len(done), step)
            done.append(1)

        done = []
        train(), train()
    """
    script = write_script(tmp_path, text)
    refused = launch(tmp_path, "--run-dir=run", script)
    assert refused.status == 2 and 'The saved ones answer to "call-1"; "call-2"' in refused.stderr
    assert launch(tmp_path, "--run-dir=run", script, "named").succeeded().stdout == "1 2\n"


@pytest.mark.slow
def test_skipped_fits_keep_their_weights_and_their_logs(tmp_path):
    text = """
        import os
        import lightning.pytorch as pl, torch

        class Model(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(()))

            def training_step(self, batch):
                failing = [(1, 0), (1, 2), (2, 1), None][int(os.environ["TORCHELASTIC_RESTART_COUNT"])]
                assert (fold, self.global_step) != failing
                self.log("fold", float(fold))
                return -self.weight * 10**fold

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 1)

        for fold in range(3):
            if not os.path.exists(f"done{fold}"):
                quiet = {"enable_progress_bar": False, "enable_model_summary": False}
                trainer = pl.Trainer(max_epochs=1, log_every_n_steps=1, logger=pl.loggers.CSVLogger("."), **quiet)
                trainer.fit(model := Model(), torch.utils.data.DataLoader(range(4)))
                print(model.weight.item(), trainer.logger.version)
                open(f"done{fold}", "w").close()
    """
    result = launch(tmp_path, write_script(tmp_path, text)).succeeded()
    assert result.stdout.splitlines() == ["4.0 0", "40.0 1", "400.0 2"]
