import contextlib
import fcntl
import functools
import gc
import hashlib
import json
import os
import shutil
import signal

import pytest

# Before the libraries that read these are imported: no test asks a server that it has not started.
os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["OMP_NUM_THREADS"] = "1"  # idle threads spin, on cores that other tests need. Launchers do not get it
pytest.register_assert_rewrite("support.launching")

from support.buckets import CLOUD_VARIABLES, BucketServer  # noqa: E402
from support.faulty_proxy import FaultyProxy  # noqa: E402
from support.launching import RunningLauncher, inherited_environment, train  # noqa: E402
from support.preloaded import HUGGING_FACE, PreloadedPython, hugging_face_settings  # noqa: E402
from support.storages import site_for  # noqa: E402

_SERVER = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--fresh", action="store_true", help="start every process of every job in a new interpreter")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Three for two cores, since many tests mostly wait for a timeout of safelaunch's or for etcd."""
    return len(os.sched_getaffinity(0)) * 3 // 2


def pytest_configure():
    for name in [name for name in os.environ if name.startswith(CLOUD_VARIABLES)]:
        del os.environ[name]
    # `nohup` and a shell's background jobs ignore these, and launchers would inherit that. A handler is not inherited.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def frozen_heap():
    """As in a worker that the template has forked, `gc.get_referrers` and collections pass over the libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def preloaded_python():
    """A function, so that a server starts with the first launch that needs it. Other settings get torch alone."""
    with contextlib.ExitStack() as stack:
        environment = inherited_environment()

        @functools.cache
        def server(modules):
            return stack.enter_context(PreloadedPython.started(environment, modules))

        yield lambda modules=(), env=environment: server(
            modules if hugging_face_settings(env) == hugging_face_settings(environment) else ()
        )


@pytest.fixture(autouse=True)
def launchers_are_preloaded(request, monkeypatch, preloaded_python):
    def popen(*arguments, **options):
        children = not request.node.get_closest_marker("fresh_workers")
        modules = HUGGING_FACE if request.node.get_closest_marker("hf") else ()
        return preloaded_python(modules, options["env"]).popen(*arguments, preloads_children=children, **options)

    if not (request.config.option.fresh or request.node.get_closest_marker("fresh")):
        monkeypatch.setattr(RunningLauncher, "preloaded", staticmethod(popen))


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


def _bucket_server(config):
    if _SERVER not in config.stash:
        config.stash[_SERVER] = server = BucketServer()
        config.add_cleanup(server.close)
    return config.stash[_SERVER]


def pytest_collection_finish(session):
    """The server idles for its first 15 s, in which other tests can run."""
    wanted = any({"bucket_server", "site"} & set(item.fixturenames) for item in session.items)
    if wanted and shutil.which("weed") and not session.config.option.collectonly:
        _bucket_server(session.config)


@pytest.fixture(scope="session")
def bucket_server(pytestconfig):
    return _bucket_server(pytestconfig)


@pytest.fixture
def bucket(bucket_server, monkeypatch):
    """A fresh `Place`. This process has its endpoint and keys, and so have the launchers that it starts."""
    return bucket_server.place().give_to(monkeypatch)


@pytest.fixture
def site(request):
    with site_for(request) as site:
        yield site


@pytest.fixture
def proxy(bucket):
    with FaultyProxy(bucket) as proxy:
        yield proxy
