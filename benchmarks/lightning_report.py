"""How soon the traceback of an unchanged Lightning script is on the screen."""

import json
import subprocess
import tempfile
import time

from common import HERE, command, verdict

FAULTS = 7


def slowest_report():
    """The longest time from a raise until its last line can be read from the launcher's output."""
    arguments = command("safelaunch", 2, "lightning_model.py", FAULTS, flags=[f"--max-restarts={FAULTS}"])
    delays, raised = [], 0.0
    with (
        tempfile.TemporaryDirectory(dir=HERE, prefix=".scratch-") as directory,
        subprocess.Popen(arguments, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job,
    ):
        for line in job.stdout:
            if line.startswith("stamp ") and '"fault"' in line:
                raised = json.loads(line[6:])["time"]
            elif line.strip().startswith("ValueError: planted"):  # a repeated traceback is cut down to this line
                delays.append(time.monotonic() - raised)
    assert len(delays) == FAULTS
    return max(delays)


if __name__ == "__main__":
    delay = slowest_report()
    print(f"raise to traceback on screen, the slowest of {FAULTS}: {delay:.3f} s (1 s {verdict(delay <= 1)})")
