"""`safelaunch drill`: runs the user's script under torchrun, then with faults, and compares the states."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import os
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

from safelaunch import drill, errors
from safelaunch.drill import Entry, PlantedFault, Step
from safelaunch.errors import FatalError, UsageError
from safelaunch.frameworks import frameworks
from safelaunch.locations import is_url
from safelaunch.text import count, say

from .. import options
from . import comparison, drill_plan, drill_report
from .comparison import DrillFinding, References
from .drill_plan import PLACES, Planned
from .drill_report import DrillOutcome
from .drill_runs import Run, Runner

_LEAST_HANG_SECONDS = 3.0
_GOOD = ("exact", "rounding", "unknown")


def _names(text: str, known: Sequence[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if unknown := [name for name in names if name not in known]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
    return names


def _add_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("the drill's flags")
    group.add_argument("--steps", type=options.positive, default=10, help="How long each run is. Default: 10.")
    group.add_argument(
        "--fault-step", type=options.positive, help="The step that each kind of fault follows. Default: halfway."
    )
    group.add_argument(
        "--faults",
        type=lambda text: _names(text, drill.FAULTS),
        default=drill.FAULTS,
        help=f"Default: {','.join(drill.FAULTS)}.",
    )
    group.add_argument(
        "--places",
        type=lambda text: _names(text, (*PLACES, "none")),
        default=PLACES,
        help=f"Where else the first kind of fault falls, or none. Default: {','.join(PLACES)}.",
    )
    group.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="KEY",
        help="State that is meant to differ, such as state.seconds. May be repeated.",
    )
    group.add_argument("--json", action="store_true", help="Print the findings as JSON.")
    return parser


def run(argv: Sequence[str]) -> int:
    parser = _add_flags(options.make_parser())
    parser.prog, parser.usage = "safelaunch drill", "safelaunch drill [flags] script [the script's arguments]"
    parser.description = "Run a script for a few steps under torchrun, then with faults, and check each resume."
    arguments, rest = options.split(parser, argv)
    head = list(argv[: len(argv) - len(rest)])
    flags = _add_flags(argparse.ArgumentParser(add_help=False, allow_abbrev=False)).parse_known_args(head[:-1])[1]
    if not options.is_alone(options.launch_config(options.parse([*flags, head[-1], *rest]), os.devnull)):
        raise UsageError("a drill runs on one node; leave out --nnodes and the rendezvous flags")
    if is_url(arguments.run_dir or ""):
        say(f"a drill runs in a temporary folder, so it neither uses nor tests {arguments.run_dir}")
    if arguments.fault_step is not None and arguments.fault_step >= arguments.steps:
        raise UsageError("--fault-step must be below --steps")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        scratch = tempfile.TemporaryDirectory(prefix="safelaunch-drill-", dir=".", ignore_cleanup_errors=True)
    except OSError as error:
        raise UsageError(f"a drill keeps its checkpoints in the working directory: {error.strerror}") from error
    with scratch as directory:
        runner = Runner(Path(directory).absolute(), flags, [head[-1], *rest], arguments.steps)
        outcome = _Drill(runner, arguments).run()
    print(drill_report.as_json(outcome) if arguments.json else drill_report.as_text(outcome))
    return errors.FINISHED if outcome.good else errors.TRAINING_FAILED


class _Drill:
    def __init__(self, runner: Runner, arguments: argparse.Namespace) -> None:
        self._runner, self._arguments = runner, arguments
        self._last: Step | None = None  # None: the script ends by itself within --steps
        self._ignored: set[str] = set()
        self._unknown_keys = list(dict.fromkeys(arguments.ignore))
        self._chance: str | None = None
        self._repeated = False  # the undisturbed run under the agent

    def run(self) -> DrillOutcome:
        say(f"{count(self._arguments.steps, 'step')} under torchrun, and then under safelaunch, with no fault")
        stock = self._runner.under_torchrun()
        followed = stock.problem is None and any(entry.event == "start" for entry in stock.entries)
        self._set_last(stock if followed else None)
        calm = self._calm = self._runner.under_agent(self._last, seconds=10 * stock.seconds + 120 if followed else None)
        if calm.problem is not None and not followed:
            raise FatalError(f"with no fault planted, {calm.problem}. Its output ends with:\n{calm.tail()}")
        if calm.problem is not None:
            say(f"with no fault planted, {calm.problem}. Its output ends with:\n{calm.tail()}")
            return DrillOutcome(DrillFinding("none", "failed", calm.problem, place="none"))
        self._baseline = stock if followed else calm
        self._apply_keys(self._baseline)
        self._apply_keys(calm)
        differs, why_not_torchrun = self._judge_launcher(calm).verdict != "exact", None
        if not followed:
            say(f"the drill could not follow the script under torchrun, whose output ends with:\n{stock.tail()}")
            why_not_torchrun = "The script could not be followed under torchrun"
        elif differs and any(entry.seeds_batches for entry in calm.entries):
            why_not_torchrun = "With seed_batches, a fit's loader workers draw other numbers than under torchrun"
        if why_not_torchrun is not None:
            self._baseline = calm
            self._set_last(calm)
            self._repeat_under_agent()
        elif differs:
            say("under torchrun again, to see what differs by chance")
            self._learn_from(stock, self._runner.under_torchrun(self._last))
        changed = self._judge_launcher(calm).verdict == "inexact"
        helps = changed and self._cold_start_helps()
        outcome = DrillOutcome(self._judge_launcher(calm), why_not_torchrun=why_not_torchrun, cold_start_helps=helps)

        commits = [entry for entry in calm.entries if entry.event == "step"]
        last_rank = max((entry.rank for entry in calm.entries), default=0)
        steps = [entry for entry in commits if entry.rank == last_rank]
        if len(steps) >= 2 and not any(entry.event == "unprotected" for entry in calm.entries):
            outcome = self._plant_all(outcome, steps)
        elif not changed:
            raise self._too_short(steps)
        return dataclasses.replace(
            outcome,
            no_fault=self._judge_launcher(calm),
            chance=self._chance,
            suspects=tuple(dict.fromkeys(name for entry in commits for name in entry.unprotected)),
            ignored=tuple(sorted(self._ignored)),
            unknown_keys=tuple(self._unknown_keys),
            fit=bool(commits) and all(entry.fit for entry in commits),
            loader_workers=any(entry.loader_workers for entry in commits),
        )

    def _set_last(self, run: Run | None) -> None:
        steps = comparison.steps_of(run.entries) if run is not None else []
        self._last = steps[-1] if len(steps) >= self._arguments.steps else None

    def _too_short(self, steps: Sequence[Entry]) -> UsageError:
        if self._chance is not None and len(comparison.steps_of(self._baseline.entries)) >= 2:
            return UsageError(
                f"the script does not repeat: under torchrun again, {self._chance}. {drill_report.REPEAT}"
            )
        warnings = "".join(f"\n  the job said: {line}" for line in self._calm.lines_with("protect"))
        return UsageError(
            f"the script committed {count(len(steps), 'step')}, and a drill needs 2; "
            f"it must {', or '.join(_ways_to_protect())}{warnings}"
        )

    # What undisturbed runs show.

    def _references(self) -> References:
        return References(self._baseline.entries, self._calm.entries, self._ignored, self._chance is None)

    def _judge_launcher(self, run: Run) -> DrillFinding:
        return comparison.judge_launcher(self._references(), run.entries)

    def _apply_keys(self, run: Run) -> None:
        """Find the parts that --ignore names in this run. Some state exists only after a resume."""
        for key in self._arguments.ignore:
            names = comparison.named_by(key, run.entries)
            self._ignored |= names
            if names and key in self._unknown_keys:
                self._unknown_keys.remove(key)

    def _learn_from(self, first: Run, second: Run) -> None:
        """Note what differs by chance, from two undisturbed runs under one launcher."""
        if second.problem is not None:
            raise FatalError(f"in a second run with no fault, {second.problem}. Its output ends with:\n{second.tail()}")
        ours, theirs = first.entries, second.entries
        self._ignored |= comparison.noise(ours, theirs) | comparison.other_imports(ours, theirs).keys()
        found = comparison.first_difference(ours, theirs, self._ignored) or comparison.other_course(
            ours, theirs, "the first"
        )
        self._chance = self._chance or (None if found is None else str(found))

    def _repeat_under_agent(self) -> None:
        say("under safelaunch again, to see what differs by chance")
        self._repeated = True
        self._learn_from(self._calm, self._runner.under_agent(self._last))

    def _cold_start_helps(self) -> bool:
        if self._arguments.no_warm_start:
            return False
        say("with --no-warm-start, to see whether that helps")
        cold = self._runner.under_agent(self._last, (), ["--no-warm-start"], 10 * self._calm.seconds + 120)
        return cold.problem is None and self._judge_launcher(cold).verdict == "exact"

    # Faults.

    def _plant_all(self, outcome: DrillOutcome, steps: Sequence[Entry]) -> DrillOutcome:
        kinds, number = self._arguments.faults, self._arguments.fault_step or len(steps) // 2
        if number >= len(steps):
            raise UsageError(f"--fault-step is {number}, and the script ends after step {len(steps)}")
        at = steps[number - 1].at
        planned = [Planned("commit", f"after {at}", PlantedFault(kind, at)) for kind in kinds]
        more, missed = drill_plan.plan(steps, self._arguments.places, kinds[0], self._last is not None)
        found = {each.fault: self._plant([each.fault])[0] for each in planned}
        for faults in drill_plan.share_runs({each.fault for each in more} - found.keys()):
            # A shared run can clear all of its faults, but cannot say which of them did harm.
            if len(faults) > 1 and all(map(_is_clear, found.values())):
                shared = self._plant(faults)
                found.update(zip(faults, shared, strict=True) if all(map(_is_clear, shared)) else ())
            found.update({fault: self._plant([fault])[0] for fault in faults if fault not in found})
        findings = [
            dataclasses.replace(found[each.fault], place=each.place, where=each.where) for each in planned + more
        ]
        return dataclasses.replace(outcome, findings=findings, missed=missed)

    def _plant(self, faults: Sequence[PlantedFault]) -> list[DrillFinding]:
        say(", then ".join(f"{f.kind} {'in the step after' if f.mid_step else 'after'} {f.after}" for f in faults))
        hang = self._hang_seconds()
        flags = [f"--hang-timeout={hang:.1f}"] if faults[0].kind == "hang" else []
        run = self._runner.under_agent(self._last, faults, flags, len(faults) * (10 * self._calm.seconds + hang) + 120)
        self._apply_keys(run)
        said = run.lines_with("not exact")
        if run.problem is not None:
            if len(faults) == 1:
                say(f"{run.problem}. Its output ends with:\n{run.tail()}")
            return [DrillFinding(fault.kind, "failed", run.problem, after=fault.after, said=said) for fault in faults]
        findings = comparison.judge(faults, self._references(), run.entries)
        # The state of a fit's callbacks is seen only under the agent, so torchrun's runs cannot show its noise.
        if findings[0].cause == "resume" and not self._repeated and any(entry.fit for entry in run.entries):
            self._repeat_under_agent()
            findings = comparison.judge(faults, self._references(), run.entries)
        return [dataclasses.replace(found, said=said) for found in findings]

    def _hang_seconds(self) -> float:
        times = [self._calm.began, *(entry.time for entry in self._calm.entries if entry.event in ("call", "step"))]
        first, *rest = (b - a for a, b in itertools.pairwise(times))
        given: float | None = self._arguments.hang_timeout.seconds
        return given or max(_LEAST_HANG_SECONDS, first, 2 * max(rest))


def _is_clear(found: DrillFinding) -> bool:
    return (found.verdict in _GOOD or found.cause == "launcher") and not found.said


def _ways_to_protect() -> list[str]:
    return ["call protect() and commit()", *filter(None, (each.protected_by for each in frameworks()))]
