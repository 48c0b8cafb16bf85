"""A real S3 server, SeaweedFS, and clients that are given its endpoint and keys, so that they look for no others."""

import contextlib
import os
import random
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from safelaunch.launcher.bucket.storage import BucketStorage
from safelaunch.launcher.storage.opening import forget_buckets
from safelaunch.locations import BucketPath

from .network import DEADLINE, need

CLOUD_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_")
BUCKET = "runs"
_PORTS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
_ONE_VOLUME = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # in place of seven
# It waits in the server's namespace. After its first write, 4.18 takes no other until it is 15 s old.
_PREPARE = """
import sys, time, urllib.request as r
master, filer, s3, bucket = sys.argv[1:]
def insist(url, method, data=None, answers=()):
    while True:
        try:
            return r.build_opener(r.ProxyHandler({})).open(r.Request(url, data, method=method), timeout=30)
        except OSError as error:
            if getattr(error, "code", None) in answers:
                return
            time.sleep(0.1)
insist(f"{filer}/buckets/{bucket}/ready", "PUT", b"ready")
insist(f"{master}/dir/assign?collection={bucket}", "GET")
insist(f"{filer}/buckets/{bucket}/ready", "PUT", b"ready")
insist(f"{s3}/{bucket}", "GET", answers=[403])
"""


@dataclass(frozen=True)
class Place:
    """A prefix in a bucket, and the way to it."""

    endpoint: str
    key: str
    secret: str
    prefix: str
    bucket: str = BUCKET

    @property
    def url(self):
        return f"s3://{self.bucket}/{self.prefix}"

    @property
    def variables(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_REGION": "us-east-1",
        }

    @property
    def env(self):
        """For a launcher's `env`, where None drops a variable."""
        files = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
        return {key: None for key in os.environ if key.startswith(CLOUD_VARIABLES)} | files | self.variables

    def give_to(self, monkeypatch):
        """For code that runs in the test's own process."""
        for key, value in self.env.items():
            monkeypatch.delenv(key) if value is None else monkeypatch.setenv(key, value)
        forget_buckets()
        return self

    @property
    def path(self):
        return BucketPath(self.url)

    def storage(self):
        """A `BucketStorage` of its own, which leaves this process's environment as it was."""
        with pytest.MonkeyPatch.context() as patch:
            self.give_to(patch)
            return BucketStorage("s3", self.bucket)

    def through(self, proxy):
        return replace(self, endpoint=proxy.endpoint)

    def client(self, **options):
        """obstore's own, to look at the objects below the prefix."""
        from obstore.store import S3Store

        config = {key.lower(): value for key, value in self.variables.items()}
        return S3Store(self.bucket, prefix=self.prefix, config=config, client_options={"allow_http": True, **options})

    def names(self, below=None):
        return sorted(found["path"] for page in self.client().list(below) for found in page)

    def read(self, name):
        return bytes(self.client().get(name).bytes())


def _reserve_ports():
    """A socket that holds the first port of a block, and the others. The kernel hands out none of them by itself."""
    while True:
        first, *others = range(start := random.SystemRandom().randrange(11000, 23000, 10), start + 1 + len(_PORTS))
        with contextlib.suppress(OSError):
            for port in others:
                socket.create_server(("127.0.0.1", port)).close()
            return socket.create_server(("127.0.0.1", first)), others


class BucketServer:
    """On loopback, or on a `host` of network.py, or on another `address` of this network namespace."""

    def __init__(self, host=None, address="127.0.0.1"):
        need("weed")
        self._prefix, self._address = (host.prefix, host.address) if host else ([], address)
        self._reservation, ports = _reserve_ports()
        self._ports = dict(zip(_PORTS, ports, strict=True))
        self._directory = Path(tempfile.mkdtemp(prefix="weed-"))  # a socket's path must be short
        self.port = self._ports["s3.port"]
        self.endpoint = f"http://{self._address}:{self.port}"
        self.key, self.secret = "KEY" + secrets.token_hex(8).upper(), secrets.token_hex(20)
        self.process = self._preparing = None
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self):
        flags = {
            **self._ports,
            "dir": self._directory,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3": "true",
            "s3.ip.bind": self._address,
            "s3.port.iceberg": 0,
            "s3.localSocket": self._directory / "s3.sock",
            "filer.localSocket": self._directory / "filer.sock",
            "master.telemetry": "false",
            "master.raftHashicorp": "true",  # with which it elects itself sooner
            "volume.max": 100,
            "volume.minFreeSpace": "64MiB",
        }
        keys = {"AWS_ACCESS_KEY_ID": self.key, "AWS_SECRET_ACCESS_KEY": self.secret}
        log = self._directory / "log"
        with open(log, "w") as output:
            # The shell ends the server when its input closes, so none outlives a test process that is killed.
            keeper = ["sh", "-c", '"$@" & read _; kill -9 $!; wait', "sh"]
            self.process = subprocess.Popen(
                [*self._prefix, *keeper, shutil.which("weed"), "server", *(f"-{k}={v}" for k, v in flags.items())],
                cwd=self._directory,
                env={"PATH": os.environ["PATH"], "HOME": str(self._directory), **keys, **_ONE_VOLUME},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )
        master, filer = (f"http://127.0.0.1:{self._ports[name]}" for name in ("master.port", "filer.port"))
        self._prepare = [*self._prefix, sys.executable, "-SI", "-c", _PREPARE, master, filer, self.endpoint]
        self._preparing = subprocess.Popen(["timeout", str(DEADLINE), *self._prepare, BUCKET])

    def place(self):
        """A fresh prefix. It waits until the server is ready."""
        assert self._preparing.wait() == 0, f"SeaweedFS does not start:\n{(self._directory / 'log').read_text()}"
        return Place(self.endpoint, self.key, self.secret, f"test-{secrets.token_hex(6)}/run")

    def new_bucket(self, name):
        self.place()
        subprocess.run(["timeout", str(DEADLINE), *self._prepare, name], check=True)
        return name

    def close(self):
        if self._preparing is not None:
            self._preparing.terminate()
            self._preparing.wait()
        if self.process is not None:
            self.process.communicate(b"\n")
        for port in self._ports.values():  # no flag moves these
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink(missing_ok=True)
        self._reservation.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
