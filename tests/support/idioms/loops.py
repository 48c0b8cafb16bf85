"""Plain training loops, protected as docs/protect.md asks."""

from .data import FEWEST_BATCHES, write_loader, write_points, write_validation_loader
from .script import lines, under, write_net
from .steps import plan_step

_READ_AHEAD = """
    def read_ahead(batches, depth):
        waiting = collections.deque()
        for batch in batches:
            waiting.append({batch})
            if len(waiting) > depth:
                yield waiting.popleft()
        yield from waiting
"""
_PREFETCHER = """
    class Prefetcher:
        def __init__(self, batches, depth):
            self.source, self.waiting = iter(batches), []
            for _ in range(depth):
                self.preload()

        def preload(self):
            batch = next(self.source, None)
            if batch is not None:
                self.waiting.append({batch})

        def __iter__(self):
            return self

        def __next__(self):
            if not self.waiting:
                raise StopIteration
            self.preload()
            return self.waiting.pop(0)
"""
_AFTER_COMMIT = 'reach(phase, guard.step, "after commit")'


def write(draft):
    draft.idioms.append("plain")
    draft.need("from safelaunch.handlers import ResumableLoader, protect")
    write_net(draft)
    _write_make_model(draft)
    shape = draft.pick(
        {"epochs": 46, "one-helper": 9, "until-step": 8, "endless-cycle": 14, "next-on-demand": 10, "no-loader": 13}
    )
    epochs = shape in ("epochs", "one-helper")
    data = None if shape == "no-loader" else write_loader(draft, lightning=False)
    validates = shape == "one-helper" or draft.chance(0.55)
    accumulates = shape not in ("one-helper", "until-step") and (not epochs or data.sized)
    accumulates = accumulates and draft.maybe("accumulation", 0.2)
    step = plan_step(draft, epochs, validates, accumulates)
    if data:
        step.keep("loader", f"ResumableLoader(make_loader(phase){', seed_batches=True' * data.seed_batches})")
    score = validates and _evaluation(draft, step, data, shape)
    peeks = {"": 16, "peek-before-protect": 2, "peek-after-protect": 2, "peek-each-epoch": 3 * epochs}
    peek = data and draft.pick(peeks)
    look = 'print("a batch has", len(next(iter(loader))), "parts")'
    step.setup.append(peek == "peek-before-protect" and look)
    step.epoch_start.append(peek == "peek-each-epoch" and look)
    loop = (_epochs if epochs else _until_step if shape == "until-step" else _steps)(draft, step, data, score)
    if step.entries:
        step.keep("state", "{" + ", ".join(step.entries) + "}")
    name = 'f"phase-{phase}", ' * draft.maybe("named-call", 0.3)
    noted = [variable for variable in step.protected + step.aliases if not variable.endswith("loader")]
    draft.define(
        under(
            "def train(phase, model):",
            "net = model.module" if draft.has("ddp") else "net = model",
            *step.setup,
            f"guard = protect({name}{', '.join(f'{variable}={variable}' for variable in step.protected)})",
            peek == "peek-after-protect" and look,
            loop,
            *(f'saw(f"phase {{phase}}, final {variable}", {variable})' for variable in noted),
            'saw(f"phase {phase}, steps", guard.step)',
            "return guard.step",
        )
    )
    several = draft.ranks > 1
    first, last = several and 'dist.init_process_group("gloo")', several and "dist.destroy_process_group()"
    draft.write_main(first, "make_model()", "dist.barrier()", last)


def _write_make_model(draft):
    body = "return Net()"
    if draft.ranks > 1:
        draft.need("import torch.distributed as dist")
        if draft.pick({"ddp": 7, "all-reduce-by-hand": 3}) == "ddp":
            body = "return nn.parallel.DistributedDataParallel(Net())"
        else:
            broadcast = under("for parameter in model.parameters():", "dist.broadcast(parameter.data, 0)")
            body = lines("model = Net()", broadcast, "return model")
    draft.define(under("def make_model():", body))


def _evaluation(draft, step, data, shape):
    """Returns the lines that set `score`."""
    source, unpack = "validation", "x, y = batch"
    # One helper takes one form of batch, and the validation loader gives no dicts.
    share = {"epochs": 0.3, "one-helper": 1 if data and data.keyed else 0.5}.get(shape, 0)
    if draft.maybe("evaluates-on-training-loader", share):
        source, unpack = "loader", data.unpack
    else:
        write_validation_loader(draft)
        step.setup.append("validation = make_validation_loader()")
    note = 'saw(f"phase {phase}, step {guard.step}, score", score)'
    if draft.ranks > 1:
        draft.define("""
            def mean_over_ranks(value):
                total = torch.tensor(value)
                dist.all_reduce(total)
                return total.item() / WORLD
        """)
    mean = "mean_over_ranks({})" if draft.ranks > 1 else "{}"
    if shape == "one-helper":
        return lines(f"score = {mean.format(f'run_epoch({source}, training=False)')}", note)
    draft.define(f"""
        @torch.no_grad()
        def evaluate(model, batches, phase, step):
            model.eval()
            total = 0.0
            for index, batch in enumerate(batches):
                {unpack}
                total += nn.functional.mse_loss(model(x), y).item()
                if index == 1:
                    reach(phase, step, "in validation")
            model.train()
            return {mean.format("total")}
    """)
    return lines(f"score = evaluate(model, {source}, phase, guard.step)", note)


def _read_ahead(draft, data, source):
    """Perhaps wraps the expression `source` in something that reads batches before they are used."""
    kind = draft.pick({"": 7, "read-ahead": 1.5, "prefetcher": 1.5})
    if not kind:
        return source
    batch = "batch"
    if draft.maybe("wrapper-transforms", 0.5):
        batch = "{key: 0.5 * part for key, part in batch.items()}" if data.keyed else "[0.5 * part for part in batch]"
    draft.define((_READ_AHEAD if kind == "read-ahead" else _PREFETCHER).format(batch=batch))
    return f"{'read_ahead' if kind == 'read-ahead' else 'Prefetcher'}({source}, depth={draft.random.randint(1, 3)})"


def _batch_loop(draft, step, data, source, may_read_ahead):
    """The head of a loop over `source`, and its first lines, which set `x, y`."""
    target, first = "batch", data.unpack
    if may_read_ahead:
        source = _read_ahead(draft, data, source)
    if not draft.has("one-helper") and draft.maybe("zip", 0.12):
        count = draft.random.choice((12, 40))  # fewer batches than the first loader has, or more
        extra = f"DataLoader(TensorDataset(*make_points({count}, 50 + RANK)), batch_size=4, shuffle=True)"
        step.keep("extra_loader", f"ResumableLoader({extra})")
        source, target = f"zip({source}, extra_loader)", "(batch, extra)"
        first = lines(first, "x = x + 0.1 * extra[0].mean(0)")
    if draft.maybe("tqdm", 0.2):
        draft.need("from tqdm import tqdm")
        source = f"tqdm({source}, disable=RANK > 0)"
    if draft.maybe("enumerate", 0.3):
        source, target = f"enumerate({source})", f"index, {target}"
    return f"for {target} in {source}:", first


def _epochs(draft, step, data, score):
    accumulates, helper = draft.has("accumulation"), ""
    limit = not (accumulates or draft.has("one-helper")) and draft.pick({"": 16, "break-first": 2, "break-last": 1})
    # `loader.index` is the place of the last batch that was fetched, so it is of no use behind a prefetcher.
    head, first = _batch_loop(
        draft, step, data, "batches" if draft.has("one-helper") else "loader", not (accumulates or limit)
    )
    if draft.has("one-helper"):
        measure = under("with torch.no_grad():", "total += nn.functional.mse_loss(model(x), y).item()")
        body = lines(
            first,
            under("if training:", step.gradients(""), step.finish(), _AFTER_COMMIT),
            under("else:", measure, 'reach(phase, guard.step, "in validation")'),
        )
        helper = under(
            "def run_epoch(batches, training):",
            "model.train(training)",
            "total = 0.0",
            under(head, body),
            "return total",
        )
        inner = "run_epoch(loader, training=True)"
    elif accumulates:
        full = "if loader.index % 2 == 1 or loader.index == len(loader) - 1:"
        inner = under(head, first, step.gradients("loader.index % 2"), under(full, step.finish(), _AFTER_COMMIT))
    else:
        inner = under(
            head,
            limit == "break-first" and under(f"if loader.index >= {FEWEST_BATCHES - 1}:", "break"),
            first,
            step.gradients(""),
            step.finish(),
            limit == "break-last" and under(f"if loader.index >= {FEWEST_BATCHES - 2}:", "break"),
            _AFTER_COMMIT,
        )
    loop = under(
        f"for epoch in range(loader.epoch, {draft.random.choice((3, 4))}):",
        data.set_epoch,
        *step.epoch_start,
        'reach(phase, guard.step, "epoch start")',
        inner,
        score,
        *step.epoch_end,
        'reach(phase, guard.step, "epoch end")',
    )
    return lines(helper, loop)


def _every_few_steps(draft, score):
    return score and under(f"if guard.step % {draft.random.randint(3, 5)} == 0:", score)


def _until_step(draft, step, data, score):
    total = draft.random.randint(10, 15)
    head, first = _batch_loop(draft, step, data, "loader", may_read_ahead=True)
    stop = under(f"if guard.step >= {total}:", "break")
    body = lines(stop, _every_few_steps(draft, score), first, step.gradients(""), step.finish(), _AFTER_COMMIT)
    return under(
        f"while guard.step < {total}:",
        data.set_epoch.replace("(epoch)", "(loader.epoch)"),
        'reach(phase, guard.step, "epoch start")',
        under(head, body),
        'reach(phase, guard.step, "epoch end")',
    )


def _steps(draft, step, data, score):
    refill = ""
    if data is None:
        start, fetch, refill = _without_loader(draft, step)
    elif draft.has("endless-cycle"):
        again = under("while True:", data.set_epoch, "yield from loader", data.set_epoch and "epoch += 1")
        draft.define(under("def forever(loader):", data.set_epoch and "epoch = loader.epoch", again))
        start = f"batches = {_read_ahead(draft, data, 'forever(loader)')}"
        fetch = lines("batch = next(batches)", data.unpack)
    else:
        start = lines(data.set_epoch.replace("(epoch)", "(loader.epoch)"), "batches = iter(loader)")
        again = under("except StopIteration:", 'reach(phase, guard.step, "epoch end")', start, "batch = next(batches)")
        fetch = lines(under("try:", "batch = next(batches)"), again, data.unpack)
    if draft.has("accumulation"):
        work = under("for part in range(2):", fetch, step.gradients("part"), refill)
    else:
        work = lines(fetch, step.gradients(""), refill)
    steps = f"range(guard.step, {draft.random.randint(10, 15)})"
    if draft.maybe("tqdm", 0.15):
        draft.need("from tqdm import tqdm")
        steps = f"tqdm({steps}, disable=RANK > 0)"
    loop = under(f"for step in {steps}:", _every_few_steps(draft, score), work, step.finish(), _AFTER_COMMIT)
    return lines(start, loop)


def _without_loader(draft, step):
    """The lines before the loop, those that set `x, y`, and those that follow the backward pass."""
    write_points(draft)
    draft.define("""
        def get_batch(inputs, targets):
            chosen = torch.randint(len(inputs), (4,))
            return inputs[chosen], targets[chosen]
    """)
    step.setup.append("inputs, targets = make_points(64, 10 * phase + RANK)")
    draw = "get_batch(inputs, targets)"
    kind = draft.pick({"random-batches": 4, "batch-in-hand": 3, "unprotected-batch-in-hand": 3})
    if kind == "random-batches":
        return "", f"x, y = {draw}", ""
    if kind == "batch-in-hand":
        step.entries.append(f'"batch": {draw}')
        return "", 'x, y = state["batch"]', f'state["batch"] = {draw}'
    draft.leave_unprotected()
    return f"batch = {draw}", "x, y = batch", f"batch = {draw}"
