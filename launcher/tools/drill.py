"""`safelaunch drill`: runs the user's script with and without faults, and compares the states."""

from __future__ import annotations

import argparse
import itertools
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from safelaunch import codec, drill, errors, processes
from safelaunch.drill import Entry, Orders
from safelaunch.entry import AGENT_COMMAND
from safelaunch.errors import FatalError, UsageError
from safelaunch.text import count, printable, say, table

from .. import options
from . import comparison
from .comparison import Difference, Finding

FORMAT_VERSION = 1
_LEAST_HANG_SECONDS = 3.0
_SHOWN_LINES = 30
_WORDS = {"exact": "yes", "rounding": "but for rounding", "inexact": "NO", "unknown": "cannot tell", "failed": "FAILED"}


def _faults(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if unknown := [name for name in names if name not in drill.FAULTS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(drill.FAULTS)}")
    return names


def _add_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("the drill's flags")
    group.add_argument("--steps", type=options.positive, default=10, help="How long each run is. Default: 10.")
    group.add_argument("--fault-step", type=options.positive, help="The step that a fault follows. Default: halfway.")
    group.add_argument("--faults", type=_faults, default=drill.FAULTS, help=f"Default: {','.join(drill.FAULTS)}.")
    group.add_argument("--json", action="store_true", help="Print the findings as JSON.")
    return parser


def run(argv: Sequence[str]) -> int:
    parser = _add_flags(options.make_parser())
    parser.prog, parser.usage = "safelaunch drill", "safelaunch drill [flags] script [the script's arguments]"
    parser.description = "Run a script for a few steps, with and without faults, and check that each resume is exact."
    arguments, rest = options.split(parser, argv)
    head = list(argv[: len(argv) - len(rest)])
    flags = _add_flags(argparse.ArgumentParser(add_help=False, allow_abbrev=False)).parse_known_args(head[:-1])[1]
    if not options.is_alone(options.launch_config(options.parse([*flags, head[-1], *rest]), os.devnull)):
        raise UsageError("a drill runs on one node; leave out --nnodes and the rendezvous flags")
    if arguments.fault_step is not None and arguments.fault_step >= arguments.steps:
        raise UsageError("--fault-step must be below --steps")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        scratch = tempfile.TemporaryDirectory(prefix="safelaunch-drill-", dir=".", ignore_cleanup_errors=True)
    except OSError as error:
        raise UsageError(f"a drill keeps its checkpoints in the working directory: {error.strerror}") from error
    with scratch as directory:
        return _Drill(Path(directory).absolute(), arguments, flags, [head[-1], *rest]).run()


class _Drill:
    def __init__(self, directory: Path, arguments: argparse.Namespace, flags: list[str], script: list[str]) -> None:
        self._directory, self._arguments, self._flags, self._script = directory, arguments, flags, script
        self._inherited = processes.descendants(os.getpid())
        self._seed, self._log = secrets.randbits(62), directory / "output"

    def run(self) -> int:
        say(f"two undisturbed runs of {count(self._arguments.steps, 'step')}")
        began = time.monotonic()
        reference, seconds = self._undisturbed(), time.monotonic() - began
        steps = max(comparison.states(reference), default=(0, 0))[0]
        if steps < 2 or any(entry.event == "unprotected" for entry in reference):
            raise UsageError(
                f"the script committed {count(steps, 'step')}, and a drill needs 2; "
                "it must call protect() and commit(), or fit a Lightning Trainer"
            )
        fault_step = self._arguments.fault_step or steps // 2
        if fault_step >= steps:
            raise UsageError(f"--fault-step is {fault_step}, and the script ends after step {steps}")
        again = self._undisturbed()
        ignored = comparison.noise(reference, again)
        chance = comparison.first_difference(reference, again, ignored)
        pauses = [b - a for a, b in itertools.pairwise(sorted([began, *(entry.time for entry in reference)]))]
        hang = self._arguments.hang_timeout.seconds or max(_LEAST_HANG_SECONDS, pauses[0], 2 * max(pauses[1:]))
        findings = []
        for fault in self._arguments.faults:
            say(f"{fault} after step {fault_step}")
            entries, problem = self._launch(fault, fault_step, hang, 10 * seconds + hang + 120)
            found = comparison.judge(fault, reference, entries, ignored, chance is None)
            if problem is not None:
                say(f"{problem}. Its output ends with:\n{self._output()}")
                found = Finding(fault, "failed", problem)
            findings.append(found)
        suspects = tuple(dict.fromkeys(name for entry in reference for name in entry.unprotected))
        self._show(findings, chance, suspects)
        good = all(found.verdict in ("exact", "rounding") for found in findings)
        return errors.FINISHED if good else errors.TRAINING_FAILED

    def _undisturbed(self) -> list[Entry]:
        entries, problem = self._launch(None, 0, None, None)
        if problem is not None:
            raise FatalError(f"with no fault planted, {problem}. Its output ends with:\n{self._output()}")
        return entries

    def _launch(
        self, fault: str | None, step: int, hang: float | None, seconds: float | None
    ) -> tuple[list[Entry], str | None]:
        """Every run has the same paths, which may be part of the script's state."""
        place = self._directory / "run"
        shutil.rmtree(place, ignore_errors=True)
        (notes := place / "drill").mkdir(parents=True)
        orders = Orders(str(notes), self._seed, self._arguments.steps, fault, step)
        # The default goes by the clock, and would make no snapshot in so short a run.
        defaults = ["--snapshot-every=2steps"] if self._arguments.snapshot_every.auto else []
        forced = [f"--run-dir={place}", f"--max-restarts={int(fault is not None)}"]
        forced += [f"--hang-timeout={hang:.1f}"] if fault == "hang" and hang is not None else []
        command = [sys.executable, "-c", AGENT_COMMAND, *self._flags, *defaults, *forced, *self._script]
        self._log.write_bytes(b"")
        for _ in range(2 if fault == "sigterm" else 1):
            status = self._call(command, {**os.environ, drill.VARIABLE: codec.dumps(orders)}, seconds)
            if status != errors.SIGNAL_BASE + signal.SIGTERM:
                break
        entries = drill.read(notes)
        ended_by_ranks = status == -signal.SIGKILL and (
            any(notes.glob("done-*")) or any(entry.event == "unprotected" for entry in entries)
        )
        if status == errors.FINISHED or ended_by_ranks:
            return entries, None
        return entries, "the job did not end in time" if status is None else f"the job ended with status {status}"

    def _call(self, command: list[str], environment: dict[str, str], seconds: float | None) -> int | None:
        processes.adopt_orphans()  # so that the next run begins only when this one's workers have let go of the GPUs
        with open(self._log, "ab") as log:
            agent = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            return agent.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            processes.kill_all(lambda: processes.descendants(os.getpid(), self._inherited), 30, last=True)
            agent.wait()

    def _output(self) -> str:
        """Less what the agent says about a run directory that is about to be removed."""
        lines = self._log.read_text(errors="replace").splitlines()
        kept = [line for line in lines if not line.startswith(("safelaunch: giving up", "safelaunch: to resume"))]
        return "\n".join(f"  {line}" for line in kept[-_SHOWN_LINES:])

    def _show(self, findings: list[Finding], chance: Difference | None, suspects: tuple[str, ...]) -> None:
        if self._arguments.json:
            fields = {"deterministic": chance is None, "undisturbed_difference": chance and str(chance)}
            more = {"faults": findings, "unprotected": suspects}
            print(codec.dumps({"format_version": FORMAT_VERSION, **fields, **more}, indent=1))
            return
        rows = [("fault", "recovery", "steps lost", "exact")]
        for found in findings:
            seconds = "-" if found.seconds is None else f"{found.seconds:.2f} s"
            rows.append(
                (
                    found.fault,
                    seconds,
                    "-" if found.steps_lost is None else str(found.steps_lost),
                    _WORDS[found.verdict],
                )
            )
        print(table(rows))
        for detail in dict.fromkeys(found.detail for found in findings if found.detail):
            print(printable(f"\n{', '.join(found.fault for found in findings if found.detail == detail)}: {detail}"))
        print(printable(f"\n{_conclusion(findings, chance, suspects)}"))


def _conclusion(findings: list[Finding], chance: Difference | None, suspects: tuple[str, ...]) -> str:
    verdicts = {found.verdict for found in findings}
    hint = f" protect() was not given {', or '.join(suspects)}." if suspects else ""
    if chance is not None:
        restored = " Its tensors were restored as they had been saved." if verdicts == {"unknown"} else ""
        return (
            f"The script is not deterministic: two undisturbed runs with the same seeds differ, {chance}. So a drill "
            f"cannot tell whether it protects all of its state.{restored}{hint} Try "
            "torch.use_deterministic_algorithms(True), and look for a use of the clock or of an unseeded generator."
        )
    if "inexact" in verdicts:
        return (
            "The script is deterministic, and its resume is NOT exact: some state is not protected, or changes after "
            f"commit().{hint} Pass it to protect(), in a dict if it is a plain value."
        )
    if "failed" in verdicts:
        return "The job did not recover from every fault."
    if "rounding" in verdicts:
        return (
            "Every resume is exact but for rounding: on more than 2 ranks, DDP sums the gradients of its first step in "
            "another order. From there on only counters, settings and generators were compared."
        )
    return "Every resume is exact."
