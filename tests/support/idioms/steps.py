"""What a plain loop does with a batch: its optimizers, schedulers and other state."""

from dataclasses import dataclass, field

from .script import lines, pick_optimizer, scheduler_call, under

_METER = """
    class Meter:
        def __init__(self):
            self.total, self.count = 0.0, 0

        def update(self, value):
            self.total, self.count = self.total + value, self.count + 1

        def state_dict(self):
            return dict(vars(self))

        def load_state_dict(self, state):
            vars(self).update(state)
"""
_AVERAGE = """
    def average_gradients(parameters):
        for parameter in parameters:
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad)
                parameter.grad /= WORLD
"""


@dataclass
class Step:
    """Lines of text, by the place where they go."""

    setup: list = field(default_factory=list)
    protected: list = field(default_factory=lambda: ["model"])  # variables, passed to `protect` by their own names
    entries: list = field(default_factory=list)  # of the protected dict `state`
    aliases: list = field(default_factory=list)  # other names for objects in `state`
    before: list = field(default_factory=list)  # may change `x`
    prediction: str = "model(x)"
    backward: str = "loss.backward()"
    update: list = field(default_factory=list)
    after: list = field(default_factory=list)  # between the update and the commit
    epoch_start: list = field(default_factory=list)
    epoch_end: list = field(default_factory=list)  # may read `score`, the validation's loss
    closure: bool = False

    def keep(self, name, value):
        self.setup.append(f"{name} = {value}")
        self.protected.append(name)

    def gradients(self, part):
        """From `x, y` to gradients. `part` is an expression for the batch's place among those of its step."""
        suffix = f" {{{part}}}" if part else ""
        quote = 'f"' if part else '"'
        passes = lines(
            f"loss = nn.functional.mse_loss({self.prediction}, y)",
            f'reach(phase, guard.step, {quote}before backward{suffix}")',
            self.backward,
        )
        if self.closure:
            passes = under("def closure():", "optimizer.zero_grad()", passes, "return loss")
        return lines(
            *self.before,
            f'reach(phase, guard.step, {quote}before forward{suffix}")',
            f'saw(f"phase {{phase}}, step {{guard.step}}, batch{suffix}", x)',
            passes,
        )

    def finish(self):
        return lines(*self.update, *self.after, "guard.commit()")


def plan_step(draft, epochs, validates, accumulates):
    step = Step()
    _optimizers(draft, step, accumulates)
    if not draft.has("no-optimizer", "added-group", "lbfgs"):
        _scheduler(draft, step, epochs, validates)
    _average(draft, step)
    _state(draft, step, epochs)
    return step


def _optimizers(draft, step, accumulates):
    ddp, by_hand = draft.has("ddp"), draft.has("all-reduce-by-hand")
    closures = not (accumulates or by_hand)
    style = draft.pick(
        {
            "": 44,
            "closure": 8 * closures,
            "lbfgs": 6 * (closures and not ddp),
            "two-optimizers": 10,
            "added-group": 8,
            "unfreezing": 12 * (not ddp),  # DDP never reduces what was frozen when it wrapped the model
            "loose-parameter": 9,
            "grad-scaler": 5,
            "no-optimizer": 4,
        }
    )
    if by_hand:
        draft.define(_AVERAGE)
        step.update.append("average_gradients(model.parameters())")
    if style == "no-optimizer":
        descend = under("for parameter in model.parameters():", "parameter -= 0.05 * parameter.grad")
        step.update += [under("with guard.updating(), torch.no_grad():", descend), "model.zero_grad()"]
        return
    call = "torch.optim.LBFGS({}, lr=0.05, max_iter=2, history_size=3)" if style == "lbfgs" else pick_optimizer(draft)
    parameters, when = "model.parameters()", draft.random.randint(1, 4)
    if style in ("two-optimizers", "added-group"):
        parameters = "net.head.parameters()"
    elif style == "loose-parameter":
        step.setup.append("temperature = nn.Parameter(torch.ones(()))")
        step.aliases.append("temperature")
        parameters, step.prediction = "[*model.parameters(), temperature]", "model(x) * temperature"
        if draft.ranks > 1:
            draft.define(_AVERAGE)
            step.update.append("average_gradients([temperature])")
    elif style == "unfreezing":
        step.setup.append("net.body.requires_grad_(False)")
        step.before.append(under(f"if guard.step == {when}:", "net.body.requires_grad_(True)"))
    step.keep("optimizer", call.format(parameters))
    if style in ("closure", "lbfgs"):
        step.closure = True
        step.update.append("loss = optimizer.step(closure)")
    elif style == "grad-scaler":
        step.keep("scaler", 'torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=3)')
        step.backward = "scaler.scale(loss).backward()"
        step.update += ["scaler.step(optimizer)", "scaler.update()", "optimizer.zero_grad()"]
    else:
        step.update.append(draft.maybe("clipping", 0.2) and "nn.utils.clip_grad_norm_(model.parameters(), 0.5)")
        step.update.append("optimizer.step()")
        if style == "two-optimizers":
            step.keep("body_optimizer", "torch.optim.Adagrad(net.body.parameters(), lr=0.02)")
            step.update.append("body_optimizer.step()")
        elif style == "added-group":
            add = 'optimizer.add_param_group({"params": net.body.parameters(), "lr": 0.002})'
            step.before.append(under(f"if guard.step == {when} and len(optimizer.param_groups) == 1:", add))
        step.update.append("model.zero_grad()" if "head" in parameters else "optimizer.zero_grad()")


def _scheduler(draft, step, epochs, validates):
    kind = draft.pick(
        {
            "": 3,
            "step-scheduler": 3,
            "epoch-scheduler": 3 * epochs,
            "plateau-scheduler": 4 * (epochs and validates),
            "rate-by-hand": 1,
        }
    )
    if kind == "rate-by-hand":
        step.before.append(under("for group in optimizer.param_groups:", 'group["lr"] = 0.02 / (1 + guard.step)'))
    elif kind:
        interval = kind.removesuffix("-scheduler")
        step.keep("scheduler", scheduler_call(draft, interval))
        place = step.after if interval == "step" else step.epoch_end
        place.append("scheduler.step(score)" if interval == "plateau" else "scheduler.step()")


def _average(draft, step):
    kind = draft.pick({"": 8, "ema": 1, "ema-by-hand": 1})
    if kind == "ema":
        draft.need("from torch.optim import swa_utils")
        step.keep("ema", "swa_utils.AveragedModel(net, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))")
        step.after.append("ema.update_parameters(net)")
    elif kind:
        step.keep("ema", "{name: value.detach().clone() for name, value in net.named_parameters()}")
        step.after.append(under("for name, value in net.named_parameters():", "ema[name].lerp_(value.detach(), 0.1)"))


def _state(draft, step, epochs):
    def share(name, value):
        step.setup.append(f"{name} = {value}")
        step.entries.append(f'"{name}": {name}')
        step.aliases.append(name)

    if draft.maybe("counter", 0.25):
        step.entries.append('"samples": 0')
        step.before.append('state["samples"] += len(x)')
    if epochs and draft.maybe("epoch-sums", 0.3):
        step.entries += ['"loss_sum": 0.0', '"history": []']
        step.epoch_start.append('state["loss_sum"] = 0.0')
        step.after.append('state["loss_sum"] += loss.item()')
        step.epoch_end.append('state["history"].append(state["loss_sum"])')
    if draft.maybe("deleted-keys", 0.12):
        step.entries.append('"todo": {f"shard-{index:02}": index for index in range(40)}')
        step.after.append('del state["todo"][min(state["todo"])]')
    if draft.maybe("array", 0.12):
        share("counts", "np.zeros(3)")
        step.after.append("counts[guard.step % 3] += loss.item()")
    if draft.maybe("deque", 0.12):
        share("replay", "collections.deque(maxlen=3)")
        step.before += ["replay.append(x[0].clone())", "x = x + 0.1 * random.choice(replay)"]
    if draft.maybe("set", 0.12):
        share("visited", "set()")
        step.after.append("visited.symmetric_difference_update({guard.step % 5})")
    if draft.maybe("rank-table", 0.12):
        share("table", "torch.zeros(20_000)")
        step.after.append(under("if guard.step >= 1:", "table[2 * guard.step + RANK] += loss.item()"))
    if draft.maybe("rank-expert", 0.1):
        step.keep("expert", "nn.Linear(4, 1)")
        step.keep("expert_optimizer", "torch.optim.Adam(expert.parameters(), lr=0.01)")
        busy = under("if (guard.step + RANK) % 3:", "nn.functional.mse_loss(expert(x), y).backward()")
        step.after += [busy, "expert_optimizer.step()", "expert_optimizer.zero_grad()"]
    if draft.maybe("meter", 0.12):
        draft.define(_METER)
        step.keep("meter", "Meter()")
        step.after.append("meter.update(loss.item())")
    noise = draft.pick({"": 14, "torch-generator": 2, "numpy-generator": 1, "global-generators": 3})
    if noise == "torch-generator":
        step.keep("noise", "torch.Generator().manual_seed(7 + RANK)")
        step.before.append("x = x + 0.1 * torch.randn(x.shape, generator=noise)")
    elif noise == "numpy-generator":
        step.entries.append('"rng": np.random.default_rng(7 + RANK)')
        step.before.append('x = x * float(state["rng"].uniform(0.9, 1.1))')
    elif noise:
        step.before.append("x = x * float(np.random.uniform(0.9, 1.1)) + 0.1 * random.random()")
    if draft.maybe("unprotected-generator", 0.02):
        draft.leave_unprotected()
        step.setup.append("jitter = random.Random(RANK)")
        step.before.append("x = x + 0.1 * jitter.random()")
