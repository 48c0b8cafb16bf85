import fcntl
import hashlib
import json
import os

import pytest

pytest.register_assert_rewrite("harness")

from harness import train  # noqa: E402


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """Each rank's final state in a run with no fault. Runs are shared between tests, and between test processes."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def finals(script="epochs.py", **config):
        config.setdefault("ranks", 2)
        name = hashlib.sha256(json.dumps([script, config], sort_keys=True).encode()).hexdigest()[:12]
        with open(root / f"undisturbed-{name}.json", "a+") as cache:
            fcntl.flock(cache, fcntl.LOCK_EX)
            if not os.fstat(cache.fileno()).st_size:
                json.dump(train(tmp_path_factory.mktemp("undisturbed"), script, **config).succeeded().finals(), cache)
            cache.seek(0)
            return json.load(cache)

    return finals
