"""A `Trainer` in the test's own process, with a checkpoint of every commit. Import it only inside a test."""

import copy
import dataclasses
import random
import shutil
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import accelerate
import torch
import transformers
from planted import digest
from support.in_process_job import InProcessJob, InProcessRank
from transformers.trainer_callback import ExportableState

import safelaunch.handlers
from safelaunch.handlers.failure import capture
from safelaunch.handlers.integrations.transformers import entry
from safelaunch.handlers.resume import callers, lineage


class Samples(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"x": torch.rand(4) + index / 10, "labels": torch.tensor(index % 3 / 2)}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, size):
        self.samples = Samples(size)

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


class Constants(Samples):
    def __getitem__(self, index):
        return {"x": torch.full((4,), index / 10), "labels": torch.tensor(index % 3 / 2)}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Dropout(0.3), torch.nn.Linear(6, 1))
        self.generation_config = transformers.GenerationConfig(max_length=1, suppress_tokens=[1])
        self.dropout, self.has_table, self.table = torch.nn.Dropout(0), False, None
        self.layers.doubles = False
        self._gain, self.scales, self.warmth = 1, {"loss": 1}, torch.ones(())
        self.shared = self.layers.shared = [1]

    def forward(self, x, labels):
        if not self.has_table:  # a flag that must not come back without what it stands for
            self.has_table, self.table = True, torch.ones(4)
        factor = self.generation_config.max_length + sum(self.generation_config.suppress_tokens) + random.random()
        factor *= self._gain * self.scales["loss"] * self.warmth.item() * getattr(self.layers, "added", 1)
        factor *= self.shared[0] + 2 * self.layers.shared[0]
        x = self.dropout(x * self.table) * (1 + self.layers.doubles)
        return {"loss": (self.layers(x)[:, 0] - labels).square().mean() * factor}


class Counting(transformers.TrainerCallback, ExportableState):
    """Its count is behind a property."""

    def __init__(self):
        self._cell = (lambda: None,)

    @property
    def count(self):
        return getattr(self._cell[0], "count", 0)

    @count.setter
    def count(self, value):
        self._cell[0].count = value

    def on_step_end(self, *args, **kwargs):
        self.count += 1

    def state(self):
        return {"args": {}, "attributes": {"count": self.count}}


class Diary(transformers.TrainerCallback):
    def __init__(self, done, stop_epoch):
        self.done, self.stop_epoch = done, stop_epoch
        self.events, self.by_name, self.window, self.layers = [], defaultdict(lambda: 0), [], [0] * 20

    def note(self, name, state):
        self.done(f"{name} {state.global_step} {state.epoch}")
        self.events.append((name, state.global_step))
        self.by_name[name] += 1
        self.layers[len(self.events) % 20] += 1
        self.window = self.events[-17:]

    def on_epoch_begin(self, args, state, control, model, **kwargs):
        self.events.append("epoch")
        model.layers[1].p = 0.3 - state.global_step / 1000 + 0 * random.random()

    def on_step_end(self, args, state, control, **kwargs):
        self.note("step", state)
        control.should_epoch_stop = state.global_step == self.stop_epoch

    def on_log(self, args, state, control, **kwargs):
        self.note("log", state)

    def on_save(self, args, state, control, **kwargs):
        self.note("save", state)

    def on_epoch_end(self, args, state, control, **kwargs):
        self.note("epoch end", state)

    def on_train_end(self, args, state, control, **kwargs):
        self.note("end", state)


class PlainLoading(transformers.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 2, shuffle=True)


class Peeking(transformers.Trainer):
    """It uses the loop's methods for ends of its own."""

    def _inner_training_loop(self, *args, **kwargs):
        self.own_loader = self.get_train_dataloader()
        return super()._inner_training_loop(*args, **kwargs)

    def training_step(self, *args, **kwargs):
        assert len(self.get_batch_samples(epoch_iterator=iter([{}]), num_batches=2, device="cpu")[0]) == 1
        assert len(self.get_batch_samples(iter([{}]), 2, "cpu")[0]) == 1
        return super().training_step(*args, **kwargs)


class Doubling:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return ({**batch, "x": 2 * batch["x"]} for batch in self.loader)

    def set_epoch(self, epoch):
        self.loader.set_epoch(epoch)


class Intercepting(transformers.Trainer):
    """As DeepSpeed's sequence parallelism does, it puts a loader of its own around the one that the loop has."""

    def _prepare_for_training(self, *args, **kwargs):
        model, loader = super()._prepare_for_training(*args, **kwargs)
        return model, Doubling(loader)


class Looping(transformers.Trainer):
    _inner_training_loop = transformers.Trainer._inner_training_loop


class Protecting(transformers.TrainerCallback):
    def never_called(self):
        safelaunch.handlers.protect(callback=vars(self))


class EvaluatingFirst(transformers.Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.evaluate()


class Skipping(transformers.Trainer):
    def get_train_dataloader(self):
        return accelerate.skip_first_batches(super().get_train_dataloader(), 1)


class NoisyCollator:
    def __init__(self):
        self.noise = random.Random(1)

    def __call__(self, rows):
        batch = torch.utils.data.default_collate(rows)
        return {**batch, "x": batch["x"] + self.noise.random()}


class SeededCollator(transformers.DataCollatorForLanguageModeling):
    """Like its base, it makes its generator at the first batch."""

    def __init__(self):
        self.seed, self.generator, self.return_tensors = 1, None, "pt"

    def torch_call(self, rows):
        if self.generator is None:
            self.create_rng()
        batch = torch.utils.data.default_collate(rows)
        return {**batch, "x": batch["x"] + torch.rand(1, generator=self.generator)}


class Retuning(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 2:
            args.max_grad_norm, args.logging_strategy = 0.01, transformers.IntervalStrategy.STEPS
            state.logging_steps, state.max_steps, kwargs["model"].generation_config.max_length = 2, 5, 2
            kwargs["model"].generation_config.suppress_tokens.append(2)
            kwargs["model"].dropout.p, kwargs["model"].layers.doubles = 0.5, True


class Editing(transformers.TrainerCallback):
    """It changes private, new and shared attributes, a dictionary and a tensor, once. No hook outlives its step."""

    def on_epoch_begin(self, args, state, control, model, **kwargs):
        if state.global_step == 0:
            model._gain = 2

    def on_step_begin(self, args, state, control, model, **kwargs):
        self.hook = model.layers.register_forward_hook(lambda *_: None)
        if state.global_step == 1:
            model.layers.added, model.layers.shared = 3, [2]

    def on_step_end(self, args, state, control, model, **kwargs):
        self.hook.remove()
        if state.global_step == 3:
            model.scales["loss"] = 0.25

    def on_log(self, args, state, control, model, **kwargs):
        if state.global_step == 4:
            model.warmth.mul_(5)


class Hooking(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 1:
            model.layers.register_forward_hook(lambda module, inputs, output: output * 2)


class Masking(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if not getattr(model, "_masked", False):
            model._masked = bool(model.layers[0].weight.register_hook(torch.zeros_like))


class Remasking(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.hook = model.layers[0].weight.register_hook(torch.zeros_like)

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 1:
            self.hook.remove()
            self.hook = model.layers[0].weight.register_hook(torch.ones_like)


class Tallying(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        model.counts = defaultdict(lambda: 0)


class Swapping(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 1:
            model.dropout = torch.nn.Tanh()


class Lending(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 1:
            model.layers.shape = lambda x: x


class LateAveraging(transformers.TrainerCallback):
    mean = None

    def on_step_end(self, args, state, control, model, **kwargs):
        self.mean = self.mean or torch.optim.swa_utils.AveragedModel(model)
        self.mean.update_parameters(model)


@dataclasses.dataclass
class Commit:
    checkpoint: object
    done: int  # how many of the run's deeds it covers
    files: object  # a copy of the output folder


class SavingRank(InProcessRank):
    def __init__(self, job, on_commit):
        super().__init__(job, 0, job.checkpoint)
        self.welcome = dataclasses.replace(self.welcome, resume=(str(job.checkpoint),) if job.checkpoint else ())
        self.update_census, self.save_calls = on_commit, mock.Mock()

    def next_call(self):
        return 0

    def finish(self):
        self.holder.detach()
        self.holder = None
        self.journal.close()


class TrainerRun:
    """Trains in `./out`. With no `folder` it is not protected."""

    def __init__(self, folder=None, start=None, saves=True, size=10, data=Samples, stop_epoch=None, **arguments):
        self.done, self.commits, self._folder, self._saves = [], [], folder, saves
        shutil.rmtree("out", ignore_errors=True)
        if start is not None:
            shutil.copytree(start.files, "out")
        elif "resume" in arguments:
            shutil.copytree(arguments["resume"].parent, "out")
        resume = arguments.pop("resume", None)
        resume = resume and f"out/{resume.name}"
        collator, callback = arguments.pop("collator", lambda: None), arguments.pop("callback", None)
        evaluated = arguments.pop("evaluated", Samples)
        transformers.set_seed(0)
        kind, patience = arguments.pop("kind", transformers.Trainer), arguments.pop("patience", None)
        settings = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 0.05}
        settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
        diary, counting = Diary(self.done.append, stop_epoch), Counting()
        stopping = [transformers.EarlyStoppingCallback(patience, 10)] if patience else []
        trainer = kind(
            Net(),
            transformers.TrainingArguments("out", **settings | arguments),
            train_dataset=data(size),
            eval_dataset=evaluated(3),
            data_collator=collator(),
            callbacks=[diary, counting, *stopping, *filter(None, [callback])],
        )
        output = trainer.train(resume) if folder is None else self._protected(trainer, start, resume)
        self.outcome = {
            "weights": digest(trainer.model),
            "output": (output.global_step, output.training_loss, _untimed(output.metrics)),
            "history": list(map(_untimed, trainer.state.log_history)),
            "exported": trainer.state.stateful_callbacks,
            "best": (trainer.state.best_metric, trainer.state.best_model_checkpoint),
            "callbacks": copy.deepcopy((diary.events, dict(diary.by_name), diary.window, diary.layers, counting.count)),
            "random": (torch.rand(1).item(), random.random()),
        }

    def _protected(self, trainer, start, resume):
        self._job = InProcessJob(self._folder, start and start.checkpoint)
        self.rank = SavingRank(self._job, self._save)
        self._job.ranks.append(self.rank)
        agent = SimpleNamespace(protection=self.rank)
        with (
            mock.patch.object(capture, "attach", lambda: agent),
            mock.patch.object(lineage, "_lineage", None),
            mock.patch.object(callers, "script_frames", lambda _: []),  # or each line of a test would be another call
        ):
            return entry._train(transformers.Trainer.train, trainer, resume)

    def _save(self):
        if self._saves is True or len(self.commits) < self._saves:
            number = len(self.commits) + 1
            files = shutil.copytree("out", self._folder / f"out-{number}")
            self.commits.append(Commit(self._job.save(number), len(self.done), files))


def _untimed(row):
    return {key: value for key, value in row.items() if not key.endswith(("_runtime", "_per_second", "_time"))}
