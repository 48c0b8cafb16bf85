"""What protection adds to a 50 ms step of transformers' Trainer, and its recovery beside torchrun's.

The cost is the time in protection's own calls: the gate, the commit, and its part of the fetch. As a check that nothing
large is left out, stock trainings take turns with the protected ones, and their turns of the loop are compared, less
the step's own work. Trainer's part of a turn varies by more than the cost, so that figure is rough.
Recovery is from a fault to the first finished step. torchrun restarts, and the script gives `resume_from_checkpoint` a
checkpoint of the very step before the fault, so it has no step to do again. In both the script begins with
`from_pretrained`, as a fine-tune does.

    .venv/bin/python benchmarks/trainer.py [cost] [recovery]
"""

import functools
import os
import sys
import tempfile
import time
from statistics import mean, median

from common import last, run, stamp, verdict

STEP_SECONDS, STEPS, ROUNDS, TENSORS = 0.05, 50, 4, 150
WIDTHS = (16, 256, 512)
WARM_UP = 10  # steps of each training that are left out
STEPS_TO_A_FAULT = 9
FAULTS = {"safelaunch": 7, "torchrun": 3}
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "ddp_find_unused_parameters": False}


def cost_workload():
    import torch
    from torch import nn
    from transformers import Trainer, TrainingArguments

    from safelaunch.handlers.control import link
    from safelaunch.handlers.guard import AgentGuard
    from safelaunch.handlers.integrations.transformers.training import ProtectedTraining

    filler, turns, ours = torch.randn(256, 256), [], [0.0]

    class Net(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.net = nn.Sequential(*(nn.Linear(width, width) for _ in range(TENSORS // 2)))
            self.turn, self.forward_seconds, self.rest = None, 0.0, 0.0

        def forward(self, x):
            now = time.perf_counter()
            if self.turn is not None:
                turns.append(now - self.turn - self.forward_seconds - self.rest)
            ours.append(0.0)
            loss = self.net(x).sum()
            while time.perf_counter() - now < STEP_SECONDS - self.rest:
                filler @ filler
            self.turn, self.forward_seconds, self.rest = now, time.perf_counter() - now, 0.0
            return {"loss": loss}

    def timed(function):
        def call(*arguments, **options):
            began = time.perf_counter()
            result = function(*arguments, **options)
            model.rest += time.perf_counter() - began
            return result

        return call

    def count(owner, name, sign=1):
        @functools.wraps(function := getattr(owner, name))
        def call(*arguments, **options):
            began = time.perf_counter()
            result = function(*arguments, **options)
            ours[-1] += sign * (time.perf_counter() - began)
            return result

        setattr(owner, name, call)

    count(AgentGuard, "_enter_gate")
    count(ProtectedTraining, "_commit")
    count(ProtectedTraining, "_fetch")
    count(Trainer, "get_batch_samples", sign=-1)
    # These are inside the optimizer's hooks, so what protection does in those is not taken for the step's own work.
    adam = sys.modules[torch.optim.Adam.__module__]
    adam.adam, torch.Tensor.backward = timed(adam.adam), timed(torch.Tensor.backward)
    torch.nn.utils.clip_grad_norm_ = timed(torch.nn.utils.clip_grad_norm_)
    settings = TrainingArguments("out", max_steps=STEPS, logging_steps=10, save_strategy="no", **QUIET)
    protection = link.current().protection
    for width in WIDTHS:
        model, samples = Net(width), [{"x": x} for x in torch.randn(STEPS * 8, width)]
        model.zero_grad = timed(model.zero_grad)
        found, own = {True: [], False: []}, []
        for protected in (True, False) * ROUNDS:
            calls, model.turn = protection.calls, None
            turns[:], ours[:] = [], [0.0]
            train = Trainer.train if protected else Trainer.train.__wrapped__
            train(Trainer(model, settings, train_dataset=samples))
            assert protection.calls == calls + protected and protection.holder is None
            found[protected] += turns[WARM_UP:]
            own += ours[WARM_UP:-1] if protected else []
        stamp("cost", own=median(own), mean=mean(own), turn=median(found[True]) - median(found[False]))


def recovery_workload(faults, folder):
    faults, warm = int(faults), "transformers" in sys.modules
    import torch
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    attempt, ours = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), "SAFELAUNCH_RUN_DIR" in os.environ

    done = []  # in this process. A callback's attribute would be restored

    class Stamps(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if len(done) == STEPS_TO_A_FAULT and attempt < faults:
                torch.distributed.barrier()  # rank 0 has finished its save
                if args.process_index == 1:
                    stamp("fault", attempt=attempt)
                    raise ValueError("planted")

        def on_step_end(self, args, state, control, **_):
            done.append(state.global_step)
            if len(done) == 1:
                stamp("first_step", attempt=attempt, step=state.global_step, warm=warm)

    model = AutoModelForCausalLM.from_pretrained(folder)
    texts = torch.randint(256, (4096, 32), generator=torch.Generator().manual_seed(0))
    steps = STEPS_TO_A_FAULT * (faults + 1)
    settings = TrainingArguments("out", ddp_backend="gloo", max_steps=steps, save_steps=STEPS_TO_A_FAULT, **QUIET)
    samples = [{"input_ids": text, "labels": text} for text in texts]
    trainer = Trainer(model, settings, train_dataset=samples, callbacks=[Stamps()])
    trainer.train(resume_from_checkpoint=True if attempt and not ours else None)


def write_model(folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = {"vocab_size": 256, "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)


def recovery(launcher, folder):
    faults = FAULTS[launcher]
    _, stamps = run(launcher, 2, "trainer.py", "recovery", faults, folder, flags=[f"--max-restarts={faults}"])
    begun = {(found["attempt"], found["step"]) for found in stamps if found["event"] == "first_step"}
    assert begun == {(n, STEPS_TO_A_FAULT * n + 1) for n in range(faults + 1)}, f"{launcher} lost steps: {begun}"
    assert launcher == "torchrun" or all(found.get("warm", True) for found in stamps), "the workers started cold"
    return median(last(stamps, "first_step", n + 1) - last(stamps, "fault", n) for n in range(faults))


def report_cost():
    for width, cost in zip(WIDTHS, run("safelaunch", 1, "trainer.py", "cost")[1], strict=True):
        added, on_average, turn = cost["own"], cost["mean"], cost["turn"]
        share, size = added / STEP_SECONDS, TENSORS // 2 * width * (width + 1) * 4 / 2**20
        print(
            f"{size:6.1f} MiB of parameters: {added * 1e3:.3f} ms, {share:.2%} of 50 ms (2% {verdict(share <= 0.02)}); "
            f"the mean, with logging steps and snapshots, {on_average / STEP_SECONDS:.2%}; "
            f"a turn is {turn * 1e3:.1f} ms longer"
        )


def report_recovery():
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder)
        ours, theirs = recovery("safelaunch", folder), recovery("torchrun", folder)
    ratio = theirs / ours
    print(f"recovery: torchrun {theirs:.2f} s, safelaunch {ours:.2f} s, {ratio:.1f}x (10x {verdict(ratio >= 10)})")


if __name__ == "__main__":
    if "RANK" in os.environ:
        {"cost": cost_workload, "recovery": recovery_workload}[sys.argv[1]](*sys.argv[2:])
    else:
        os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        for part in sys.argv[1:] or ("cost", "recovery"):
            {"cost": report_cost, "recovery": report_recovery}[part]()
