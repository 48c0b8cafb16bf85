"""Prints how it was started. It imports nothing heavy."""

import json
import os
import signal
import sys

main = sys.modules["__main__"]
facts = {
    "argv": sys.argv,
    "path": sys.path,
    "name": __name__,
    "file": __file__,
    "spec": main.__spec__ and main.__spec__.name,
    "globals": sorted(name for name in globals() if name.startswith("__")),
    "environment": dict(os.environ),
    "unbuffered": sys.stdout.write_through,
    "own_session": os.getsid(0) == os.getpid(),
    "signals": [str(signal.getsignal(number)) for number in (1, 2, 3, 10, 13, 15, 17)],
}
with open(os.path.join(os.environ["OUT"], f"facts-{os.environ['RANK']}.json"), "w") as file:
    json.dump(facts, file)
os.write(1, f"out {os.environ['RANK']} apple\n".encode())
os.write(2, f"err {os.environ['RANK']} pear\n".encode())
