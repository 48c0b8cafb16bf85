"""A run in a bucket whose only machine is destroyed, with its disk."""

import shutil

from .launching import RunningLauncher, fault, launch, training_arguments

SHORT_LEASE = {"SAFELAUNCH_LEASE_SECONDS": "6"}


def train_until_lost(directory, url, script, step, flags=(), faults=(), **config):
    """Both ranks stop in `step`, the one before is saved, and all is killed. `directory` is then gone."""
    faults = [*faults, fault("hang", None, step, "first_batch", attempt=len(faults))]
    arguments = training_arguments(directory, script, flags=[f"--run-dir={url}", *flags], faults=faults, **config)
    with RunningLauncher(directory, arguments, env=SHORT_LEASE) as job:
        job.await_output("hanging", times=2)
        assert f"saved step {step - 1}" in launch(directory, "save", url).succeeded().stderr
    shutil.rmtree(directory)
