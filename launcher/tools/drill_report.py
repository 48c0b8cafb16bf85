"""What a drill tells the user: the table, the conclusion and the advice."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from safelaunch import codec
from safelaunch.drill import BARE_LOADER, GENERATORS, INPUTS, UNPROTECTED
from safelaunch.text import printable, some, table

from .comparison import DrillFinding
from .drill_plan import Missed

FORMAT_VERSION = 1
REPEAT = (
    "Seed each generator that the script makes itself, and keep the clock out of its computation. If it reads files "
    "that an earlier run wrote, keep those under $SAFELAUNCH_RUN_DIR, which is empty in each of a drill's runs."
)
_WORDS = {"exact": "yes", "rounding": "but for rounding", "inexact": "NO", "unknown": "cannot tell", "failed": "FAILED"}
_MISSED = {
    "mid-step": "in mid-step",
    "epoch": "on an epoch's edge",
    "validation": "after a validation",
    "later-call": "in a later protect() or fit",
}


@dataclass(frozen=True)
class DrillOutcome:
    no_fault: DrillFinding
    findings: Sequence[DrillFinding] = ()
    missed: Sequence[Missed] = ()
    chance: str | None = None  # how two undisturbed runs differed
    suspects: tuple[str, ...] = ()  # what `protect` was not given
    ignored: tuple[str, ...] = ()
    unknown_keys: tuple[str, ...] = ()
    fit: bool = False  # the script trains with a framework, and does not call `protect` itself
    loader_workers: bool = False
    cold_start_helps: bool = False
    why_not_torchrun: str | None = None  # is the baseline

    @property
    def baseline(self) -> str:
        return "torchrun" if self.why_not_torchrun is None else "safelaunch"

    @property
    def rows(self) -> list[DrillFinding]:
        return [*[self.no_fault] * (self.baseline == "torchrun"), *self.findings]

    @property
    def good(self) -> bool:
        return all(found.verdict in ("exact", "rounding") for found in self.rows)

    @property
    def weights_match(self) -> bool | None:
        answers = {found.weights_match for found in self.rows}
        return False if False in answers else True if answers == {True} else None


def as_json(outcome: DrillOutcome) -> str:
    fields = {
        "format_version": FORMAT_VERSION,
        "deterministic": outcome.chance is None,
        "undisturbed_difference": outcome.chance,
        "faults": [found for found in outcome.findings if found.place == "commit"],
        "unprotected": outcome.suspects,
        "baseline": outcome.baseline,
        "no_fault": outcome.no_fault if outcome.baseline == "torchrun" else None,
        "places": [found for found in outcome.findings if found.place != "commit"],
        "not_reached": outcome.missed,
        "weights_match": outcome.weights_match,
        "ignored": outcome.ignored,
        "unknown_keys": outcome.unknown_keys,
        "advice": advice(outcome),
    }
    return codec.dumps(fields, indent=1)


def as_text(outcome: DrillOutcome) -> str:
    rows = [("fault", "where", "recovery", "steps lost", "weights", "exact"), *map(_row, outcome.rows)]
    notes = [f"No fault fell {_MISSED[missed.place]}: {missed.reason}." for missed in outcome.missed]
    notes += [f"Not compared: {some(outcome.ignored, most=6)}."] * bool(outcome.ignored)
    notes += [f"--ignore {key} names nothing that the drill compared." for key in outcome.unknown_keys]
    if outcome.baseline != "torchrun":
        notes.append(f"{outcome.why_not_torchrun}, so the baseline is a run under safelaunch.")
    ending = [_conclusion(outcome), *(f"- {line}" for line in advice(outcome))]
    if outcome.chance is None and any(found.cause in ("resume", "restore") for found in outcome.findings):
        ending.append("If none of that applies, the mistake is probably safelaunch's own.")
    paragraphs = [table(rows), *_details(outcome.rows), "\n".join(notes), "\n".join(ending)]
    return printable("\n\n".join(filter(None, paragraphs)))


def _row(found: DrillFinding) -> tuple[str, ...]:
    weights = {True: "same", False: "differ", None: "-"}[found.weights_match]
    return (
        found.fault,
        found.where or "-",
        "-" if found.seconds is None else f"{found.seconds:.2f} s",
        "-" if found.steps_lost is None else str(found.steps_lost),
        "rounded" if found.verdict == "rounding" and weights == "differ" else weights,
        _WORDS[found.verdict],
    )


def _label(found: DrillFinding) -> str:
    return {"commit": found.fault, "none": "with no fault"}.get(found.place, found.where)


def _details(rows: Sequence[DrillFinding]) -> list[str]:
    """One paragraph for each group of findings that are alike."""
    paragraphs = []
    for detail in dict.fromkeys(found.detail for found in rows if found.detail or found.said):
        alike = [found for found in rows if found.detail == detail and (detail or found.said)]
        said = next((found.said for found in alike if found.said), ())
        head = f"{', '.join(map(_label, alike))}: {detail or 'nothing differed within these steps'}"
        paragraphs.append("\n".join([head, *(f"  the job said: {line}" for line in said)]))
    return paragraphs


def _conclusion(outcome: DrillOutcome) -> str:
    verdicts = {found.verdict for found in outcome.findings}
    hint = f" protect() was not given {', or '.join(outcome.suspects)}." if outcome.suspects else ""
    weights = {True: " The weights matched in every run.", False: " The weights did not match.", None: ""}
    if outcome.no_fault.verdict == "failed":
        return "The script runs under torchrun, and FAILS under safelaunch with no fault planted."
    if outcome.chance is not None:
        restored = " Its tensors were restored as they had been saved." if verdicts == {"unknown"} else ""
        return (
            f"The script is not deterministic: two undisturbed runs with the same seeds differ, {outcome.chance}. So a "
            f"drill cannot tell whether it protects all of its state.{restored}{hint}"
        )
    if outcome.no_fault.verdict == "inexact":
        text = "With no fault at all, the script does NOT run as it does under torchrun."
    elif "inexact" in verdicts:
        text = f"The script is deterministic, and its resume is NOT exact.{hint}"
    elif "failed" in verdicts:
        return "The job did not recover from every fault."
    elif "rounding" in verdicts:
        return (
            "Every resume is exact but for rounding: on more than 2 ranks, DDP sums the gradients of its first step in "
            "another order. From there on only counters, settings and generators were compared."
        )
    else:
        text = "Every resume is exact."
    return text + weights[outcome.weights_match]


def advice(outcome: DrillOutcome) -> list[str]:
    """What the user can do about the findings. A test follows each piece of advice on a script."""
    lines = [REPEAT] * (outcome.chance is not None)
    lines += ["Add --no-warm-start: with it the script ran as under torchrun."] * outcome.cold_start_helps
    wrong = [found for found in outcome.findings if found.cause in ("resume", "restore")]
    if restore := next((found.difference for found in wrong if found.cause == "restore"), None):
        lines.append(f"If `{restore.owner}` has a load_state_dict of its own, make it load all that state_dict gives.")
    if outcome.chance is None and (resumes := [found for found in wrong if found.cause == "resume"]):
        lines += _on_resumes(outcome, resumes)
    # Where the weights agree, the value may be one that training does not depend on.
    harmless = (found.difference for found in outcome.rows if found.verdict == "inexact" and found.weights_match)
    first = next(
        (d for d in harmless if d and d.owner not in (GENERATORS, INPUTS) and UNPROTECTED not in d.owner), None
    )
    if first is not None:
        lines.append(f"If {first.part} is meant to differ, as a timer is, add --ignore {shlex.quote(first.part)}.")
    return lines


def _on_resumes(outcome: DrillOutcome, findings: Sequence[DrillFinding]) -> list[str]:
    differences = [found.difference for found in findings if found.difference is not None]
    owners = {owner for found in differences for owner in (found.owner, *found.others)}
    lines = []
    if outcome.loader_workers and INPUTS in owners and BARE_LOADER not in outcome.suspects:
        how = "give ResumableLoader seed_batches=True"
        if outcome.fit:
            how = "add SafeLaunchCallback(seed_batches=True) if the trainer takes it, or else load without workers"
        lines.append(f"If the dataset draws random numbers in the loader's workers, {how}.")
    if outcome.fit:
        lines.append(
            "If the module, the datamodule or a callback keeps a value from step to step, return it from the "
            "state_dict() of a callback or the datamodule, and put it back in load_state_dict(). "
            "Where callbacks have no such methods, keep it in an attribute of one."
        )
        return lines
    if objects := [name for name in outcome.suspects if name != BARE_LOADER]:
        lines.append(f"Pass {' and '.join(f'the {name[2:]}' for name in objects)} to protect(), under any keyword.")
    if BARE_LOADER in outcome.suspects:
        lines.append(
            "If the script trains from a DataLoader, wrap it in ResumableLoader, pass that to protect(), iterate over "
            "it, and count epochs from its `epoch`."
        )
    if any(found.other_steps for found in findings):
        lines.append("Start the loop from `guard.step` or from the loader's `epoch`, and not from 0.")
    if differences and not all(UNPROTECTED in found.owner and not found.others for found in differences):
        lines.append(
            "If one step leaves a value for the next, such as a counter, a batch drawn ahead or a NumPy generator, "
            "keep it in a dict, pass the dict to protect(), and always read the value from the dict."
        )
        lines.append("If code after commit() changes state or draws random numbers, move it before commit().")
    return lines
