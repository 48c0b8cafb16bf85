"""Runs generated training scripts with faults under safelaunch, and compares each with its run under torchrun.

    python tests/generated.py --seeds 0-299 --jobs 2 --keep kept --cache baselines
    python tests/generated.py --seeds 17 --show

A script is "equal", or it differs and safelaunch "said so", or it is "WRONG". "INVALID" means that it failed under
torchrun, or that a fault never fired. The status is 0 if none is WRONG or INVALID, and at least 90% are equal.
"""

import argparse
import collections
import dataclasses
import functools
import hashlib
import json
import multiprocessing
import os
import shlex
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from support.idioms import generate, trial
from support.idioms.launch import ENVIRONMENT, Run, launch, prepare


def seeds(text):
    spans = [[int(end) for end in part.split("-")] for part in text.split(",")]
    return [seed for span in spans for seed in range(span[0], span[-1] + 1)]


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=seeds, default="0-15", help="such as 0-299 or 3,17,40-45")
    parser.add_argument(
        "--hf", action="store_true", help="scripts for Trainer and Accelerate; needs requirements-hf.txt"
    )
    parser.add_argument("--having", metavar="IDIOM", help="only the seeds whose script has this idiom")
    parser.add_argument("--jobs", type=int, default=2, help="scripts at a time")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for each script that is not simply equal")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="for the results of the runs under torchrun")
    parser.add_argument("--timeout", type=float, default=120, help="seconds after which a run counts as hung")
    parser.add_argument("--fresh", action="store_true", help="start each launcher by its command, not as a fork")
    parser.add_argument("--torchrun-only", action="store_true", help="check only that the scripts are valid")
    parser.add_argument("--show", action="store_true", help="print the scripts, and run nothing")
    return parser.parse_args(arguments)


def cache_file(script, options):
    libraries = ("torch", "transformers", "accelerate") if options.hf else ("torch", "lightning")
    key = json.dumps([script.text, script.ranks, options.fresh, *map(version, libraries)])
    return options.cache and options.cache / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def run_undisturbed(script, folder, options):
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={script.ranks}"]
    run = launch("torchrun", flags, script.text, folder / "torchrun", {}, options.fresh, options.timeout)
    if run.status == 0 and (path := cache_file(script, options)):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps(dataclasses.asdict(run)))
        partial.replace(path)
    return run


def examine(script, folder, options):
    """Returns the verdict, and the faults that were planted."""
    path = cache_file(script, options)
    cached = bool(path and path.exists())
    baseline = Run(**json.loads(path.read_text())) if cached else run_undisturbed(script, folder, options)
    if invalid := trial.check_baseline(baseline):
        return invalid, {}
    plan = trial.plan_faults(script, baseline.points)
    if options.torchrun_only:
        return trial.Verdict(trial.VALID), plan.faults
    flags = ["--local-addr=127.0.0.1", f"--nproc-per-node={script.ranks}", "--run-dir=run", *plan.flags]
    run = launch("safelaunch", flags, script.text, folder / "safelaunch", plan.faults, options.fresh, options.timeout)
    variables = [f"{name}={value}" for name, value in {**ENVIRONMENT, "FAULTS": json.dumps(plan.faults)}.items()]
    command = shlex.join(["env", *variables, "safelaunch", *flags, "train.py"])
    (folder / "command.txt").write_text(f"# In an empty folder, with a copy of train.py:\n{command}\n")
    verdict = trial.judge(baseline, run, plan)
    if cached and verdict.word != trial.EQUAL:  # `ResumableLoader` runs under torchrun too, and may have changed since
        baseline = run_undisturbed(script, folder, options)
        verdict = trial.check_baseline(baseline) or trial.judge(baseline, run, plan)
    return verdict, plan.faults


def try_script(script, options):
    with tempfile.TemporaryDirectory(prefix="generated-") as name:
        verdict, faults = examine(script, Path(name), options)
        if options.keep:
            kept = options.keep / f"seed-{script.seed}"
            shutil.rmtree(kept, ignore_errors=True)
            if verdict.detail:
                shutil.copytree(name, kept, symlinks=True)
    return verdict, faults


def describe(script, verdict, faults):
    word = "false alarm" if verdict.false_alarm else verdict.word
    planted = "; ".join(f"{kind} at {point}" for point, kind in faults.items())
    parts = (f"ranks={script.ranks} {' '.join(script.idioms)}", planted, verdict.detail)
    return f"{script.seed:4} {word:11} {' | '.join(part for part in parts if part)}"


def summarize(scripts, verdicts, seconds):
    by_word = collections.defaultdict(list)
    for script, verdict in zip(scripts, verdicts, strict=True):
        by_word[verdict.word].append(script.seed)
        if verdict.false_alarm:
            by_word["false alarm"].append(script.seed)
    word = trial.VALID if by_word[trial.VALID] else trial.EQUAL  # a false alarm is equal too
    good = len(by_word[word])
    print(f"{good} of {len(scripts)} {word} ({good / len(scripts):.1%}), in {seconds:.0f} s")
    for word in ("false alarm", trial.SAID_SO, trial.WRONG, trial.INVALID):
        print(f"{word}: {len(by_word[word])} {','.join(map(str, by_word[word]))}".rstrip())


def main(arguments):
    options = parse(arguments)
    scripts = [generate(seed, options.hf) for seed in options.seeds]
    scripts = [script for script in scripts if options.having in (None, *script.idioms)]
    if not scripts:
        sys.exit(f"none of these seeds has the idiom {options.having}")
    if options.show:
        print("\n\n".join(script.text for script in scripts), end="")
        return 0
    start, verdicts = time.monotonic(), []
    prepare(options.fresh, options.hf)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        results = pool.map(functools.partial(try_script, options=options), scripts)
        for script, (verdict, faults) in zip(scripts, results, strict=True):
            print(describe(script, verdict, faults), flush=True)
            verdicts.append(verdict)
    summarize(scripts, verdicts, time.monotonic() - start)
    return 0 if trial.passes(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
