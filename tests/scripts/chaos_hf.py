"""The soak's workloads for a Trainer, also with LoRA or ZeRO, and for a loop on Accelerate. See `chaos.py`."""

import itertools
import types

import torch
from accelerate import Accelerator, DataLoaderConfiguration, DistributedDataParallelKwargs
from chaos import loss_of, marks, optimize, parts, run, shout
from planted import CONFIG
from transformers import Trainer, TrainerCallback, TrainingArguments

from safelaunch.handlers import ResumableLoader, protect


def with_adapters(net):
    from peft import LoraConfig, inject_adapter_in_model

    return inject_adapter_in_model(LoraConfig(r=2, target_modules=["0", "2"]), net)


def zero_arguments():
    import deepspeed
    from accelerate import DistributedType, PartialState

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # only inference uses it, and it takes a minute
    deepspeed.init_distributed("gloo")
    # Accelerate sets up DeepSpeed only if it is not told to use the CPU, and then knows no backend for one.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    zero = {"stage": 2, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000}
    settings = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero}
    return {"deepspeed": settings, "dataloader_pin_memory": False}


def trainer():
    net, loader = parts()
    net = with_adapters(net) if CONFIG["mode"] == "lora" else net
    # ZeRO gives the optimizer its own partitions in the place of the parameters.
    held = types.SimpleNamespace(parameters=lambda: [*net.parameters(), *optimizer.param_groups[0]["params"]])

    class Model(torch.nn.Module):
        start = None

        def forward(self, indices, x):
            step = training.state.global_step
            if self.start is None:
                self.start = step
                shout(start=step)
            elif step > self.start:
                shout(step=step, done=step - self.start)
            shout(
                step=step + 1, epoch=step // len(loader), samples=indices.tolist(), **marks(held, optimizer, scheduler)
            )
            return {"loss": loss_of(self.net, x)}

    class Notes(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            shout(after=state.global_step, **marks(held, optimizer, scheduler))

    model = Model()
    model.net = net
    optimizer, scheduler = optimize(model.parameters())
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 50}
    engine = zero_arguments() if CONFIG["mode"] == "zero" else {"use_cpu": True, "ddp_backend": "gloo"}
    arguments = TrainingArguments("out", max_steps=10**6, per_device_train_batch_size=3, **engine, **quiet)
    samples = [{"indices": index, "x": x} for index, x in loader.dataset]
    training = Trainer(model, arguments, train_dataset=samples, optimizers=(optimizer, scheduler), callbacks=[Notes()])
    # With the global generator, each epoch's iterator would draw between one step's end and the next one's note.
    loader_of = training.get_train_dataloader

    def with_own_generator():
        (made := loader_of()).base_dataloader.generator = torch.Generator()
        return made

    training.get_train_dataloader = with_own_generator
    training.train()


def accelerate():
    accelerator = Accelerator(
        cpu=True,
        dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0),
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
    )
    net, loader = parts()
    loader = torch.utils.data.DataLoader(loader.dataset, 3, shuffle=True, generator=torch.Generator())
    own = optimize(net.parameters())
    model, optimizer, scheduler, loader = accelerator.prepare(net, *own, loader)
    guard = protect(model=model, optimizer=optimizer, scheduler=scheduler, loader=(loader := ResumableLoader(loader)))
    shout(start=(start := guard.step))
    for epoch in itertools.count(loader.epoch):
        for indices, x in loader:
            step = guard.step + 1
            shout(step=step, epoch=epoch, samples=indices.tolist(), **marks(net, *own))
            accelerator.backward(loss_of(model, x))
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            shout(after=step, **marks(net, *own))
            guard.commit()
            shout(step=step, done=step - start)


run(accelerate if CONFIG["mode"] == "accelerate" else trainer)
