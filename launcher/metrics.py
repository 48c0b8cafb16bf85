"""`--metrics-port`: Prometheus metrics and the two probes."""

from __future__ import annotations

import socket
import socketserver
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from safelaunch.errors import MachineError
from safelaunch.messages import Message

from .loop import UNHEALTHY_SECONDS

CAUSES = ("exception", "signal", "exit", "hang", "node_lost")


@dataclass(frozen=True)
class Gauges(Message):
    """The leader's metrics, which every node serves."""

    training: bool
    restarts: dict[str, int]
    steps_lost: int
    recoveries: tuple[float, ...]
    checkpoints: tuple[float, ...]
    useful: float
    elapsed: float


class Metrics:
    """The job's figures. The agent's thread writes them, and the server's threads read them."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.step = 0
        self.restarts: Counter[str] = Counter(dict.fromkeys(CAUSES, 0))
        self.steps_lost = 0
        self.recoveries: list[float] = [0, 0.0]  # their count, and their sum in seconds
        self.checkpoints: list[float] = [0, 0.0]
        self._clock, self._launched = clock, clock()
        self._training_since: float | None = None
        self._useful = 0.0

    @property
    def training(self) -> bool:
        return self._training_since is not None

    def begin_training(self) -> None:
        if self._training_since is None:
            self._training_since = self._clock()

    def end_training(self, at: float | None = None) -> None:
        if (since := self._training_since) is not None:
            self._training_since = None
            self._useful += max(0.0, (self._clock() if at is None else at) - since)

    def lose(self, steps: int, seconds: float) -> None:
        self.steps_lost += steps
        self._useful = max(0.0, self._useful - seconds)

    def note_step(self, step: int) -> None:
        self.step = step

    def note_restart(self, cause: str) -> None:
        self.restarts[cause] += 1

    def note_recovery(self, seconds: float) -> None:
        self.recoveries = [self.recoveries[0] + 1, self.recoveries[1] + seconds]

    def note_checkpoint(self, seconds: float) -> None:
        self.checkpoints = [self.checkpoints[0] + 1, self.checkpoints[1] + seconds]

    def gauges(self) -> Gauges:
        now, since = self._clock(), self._training_since
        useful = self._useful + (now - since if since is not None else 0.0)
        summaries = tuple(self.recoveries), tuple(self.checkpoints)
        return Gauges(self.training, dict(self.restarts), self.steps_lost, *summaries, useful, now - self._launched)

    def adopt(self, gauges: Gauges) -> None:
        now = self._clock()
        self.restarts, self.steps_lost = Counter(gauges.restarts), gauges.steps_lost
        self.recoveries, self.checkpoints = list(gauges.recoveries), list(gauges.checkpoints)
        self._useful, self._launched = gauges.useful, now - gauges.elapsed
        self._training_since = now if gauges.training else None

    def goodput(self) -> float:
        gauges = self.gauges()
        return gauges.useful / max(gauges.elapsed, 1e-9)

    def text(self) -> str:
        def summary(values: list[float]) -> dict[str, float]:
            return {"_count": values[0], "_sum": values[1]}

        by_cause = {f'{{cause="{cause}"}}': float(count) for cause, count in dict(self.restarts).items()}
        families: list[tuple[str, str, str, dict[str, float]]] = [
            ("step", "gauge", "Finished steps.", {"": self.step}),
            ("restarts_total", "counter", "Restarts, by the kind of root cause.", by_cause),
            ("steps_lost_total", "counter", "Finished steps that had to be done again.", {"": self.steps_lost}),
            ("recovery_seconds", "summary", "From a failure until all ranks have resumed.", summary(self.recoveries)),
            ("checkpoint_seconds", "summary", "The time to write a checkpoint.", summary(self.checkpoints)),
            ("goodput_ratio", "gauge", "The share of this launch spent on steps that were kept.", {"": self.goodput()}),
        ]
        lines = []
        for name, kind, meaning, samples in families:
            lines += [f"# HELP safelaunch_{name} {meaning}", f"# TYPE safelaunch_{name} {kind}"]
            lines += [f"safelaunch_{name}{suffix} {value:.12g}" for suffix, value in samples.items()]
        return "\n".join(lines) + "\n"


def serve(metrics: Metrics, address: str | None, port: int, loop_turned_at: Callable[[], float]) -> None:
    """Serve HTTP on `address`, or else on every interface, since probes and scrapers come from other hosts."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path, status = self.path.partition("?")[0], HTTPStatus.OK
            checks = {"/healthz": time.monotonic() - loop_turned_at() < UNHEALTHY_SECONDS, "/readyz": metrics.training}
            if path != "/metrics" and not checks.get(path):
                status = HTTPStatus.SERVICE_UNAVAILABLE if path in checks else HTTPStatus.NOT_FOUND
            body = (metrics.text() if path == "/metrics" else f"{status.phrase}\n").encode()
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """Log nothing: the console is the training's."""

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = allow_reuse_address = True
        address_family = socket.AF_INET6 if ":" in (address or ":") and socket.has_dualstack_ipv6() else socket.AF_INET

        def handle_error(self, request: Any, client_address: Any) -> None:
            """Ignore a scraper that hangs up."""

    try:
        server = Server((address or "", port), Handler)
    except OSError as error:
        raise MachineError(f"--metrics-port: cannot listen on port {port}: {error.strerror}", error.errno) from error
    threading.Thread(target=server.serve_forever, args=(3600,), name="safelaunch-metrics", daemon=True).start()
