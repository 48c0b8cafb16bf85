"""The share of the time that went into steps that were kept."""

from safelaunch.launcher.metrics import Metrics


def test_goodput_leaves_out_the_start_the_recovery_and_the_lost_steps():
    now = [0.0]
    metrics = Metrics(lambda: now[0])
    now[0] = 10
    assert not metrics.training
    metrics.begin_training()
    now[0] = 65
    metrics.end_training(at=60)
    metrics.lose(steps=4, seconds=5)
    now[0] = 70
    metrics.begin_training()
    now[0] = 100
    assert metrics.goodput() == 0.75
