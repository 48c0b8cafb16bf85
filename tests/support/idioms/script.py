"""A script in the making, and the parts that plain loops and Lightning fits share."""

import random
import textwrap
from dataclasses import dataclass

PROBES = '''
def plain(value):
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, np.random.Generator):
        value = value.bit_generator.state
    if hasattr(value, "state_dict"):
        value = value.state_dict()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, set, collections.deque)):
        items = [plain(item) for item in (sorted(value) if isinstance(value, set) else value)]
        return items if len(items) < 100 else zlib.crc32(repr(items).encode())
    return value


def saw(what, value):
    """Notes a value to compare. A later note of the same name replaces it, as when a step is done again."""
    with open(f"seen-{RANK}.jsonl", "a") as file:
        print(json.dumps([f"rank {RANK}, {what}", plain(value)]), file=file)


def reach(phase, step, place):
    """Fails here, once, if the variable FAULTS names this point."""
    point = f"rank {RANK}, phase {phase}, step {step}, {place}"
    with open(f"points-{RANK}.jsonl", "a") as file:
        print(json.dumps([RANK, phase, step, place]), file=file)
    kind = json.loads(os.environ.get("FAULTS", "{}")).get(point)
    if kind and not os.path.exists(f"fired at {point}"):
        open(f"fired at {point}", "w").close()
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError("a planted fault")
'''


@dataclass(frozen=True)
class Script:
    seed: int
    text: str
    ranks: int
    idioms: tuple[str, ...]
    unprotected: bool  # it leaves out state that reaches the model's inputs, which only the witness can notice


def lines(*parts):
    """Joins the parts, without those that are empty or false, as an idiom that was not chosen is."""
    return "\n".join(textwrap.dedent(part).strip("\n").rstrip() for part in parts if part)


def under(head, *parts):
    return f"{head}\n{textwrap.indent(lines(*parts), '    ')}"


def members(head, *parts):
    """A class, with an empty line between its members."""
    return under(head, "\n\n".join(lines(part) for part in parts if part))


class Draft:
    """The choices made so far, and the text that they need at the script's top level."""

    def __init__(self, seed):
        self.seed = seed
        self.random = random.Random(seed)
        self.ranks = self.random.choice((1, 2))
        self.idioms = []
        self._unprotected = False
        self._variables = {}
        self._imports = ["import numpy as np", "import torch", "from torch import nn"]
        self._definitions = []
        self._preparations = []

    def chance(self, probability):
        return self.random.random() < probability

    def maybe(self, idiom, probability):
        """Whether the script uses `idiom`."""
        if chosen := self.chance(probability):
            self.idioms.append(idiom)
        return chosen

    def pick(self, weights):
        """One of the idioms that `weights` maps to their weights. The empty name stands for none."""
        (idiom,) = self.random.choices(list(weights), list(weights.values()))
        if idiom:
            self.idioms.append(idiom)
        return idiom

    def has(self, *idioms):
        return any(idiom in self.idioms for idiom in idioms)

    def leave_unprotected(self):
        self._unprotected = True

    def need(self, *imports):
        self._imports += [line for line in imports if line not in self._imports]

    def export(self, **variables):
        self._variables.update(variables)

    def define(self, text):
        if lines(text) not in self._definitions:
            self._definitions.append(lines(text))

    def prepare(self, line):
        """Adds a line that runs before the process group is made."""
        self._preparations.append(line)

    def write_main(self, first, shared_model, barrier, last=""):
        """Calls `train(phase)` once or several times. `shared_model` makes a model for two stages to pass on."""
        shape = self.pick({"": 76, "folds": 8, "skip-finished-folds": 9, "two-stages": 7})
        self.define("""
            def seed_everything(seed):
                random.seed(seed)
                np.random.seed(seed)
                torch.manual_seed(seed)
        """)
        barrier = self.ranks > 1 and barrier
        seed = f"seed_everything({self.seed} + RANK)"
        seed_fold = f"seed_everything({self.seed} + 100 * phase + RANK)"
        between = 'reach(phase, steps, "between phases")'
        if shape == "folds":
            each = self.chance(0.5) and seed_fold
            body = lines(seed, under("for phase in range(2):", each, f"steps = train(phase, {shared_model})", between))
        elif shape == "skip-finished-folds":
            body = under(
                f"for phase in range({self.random.choice((2, 3))}):",
                under('if os.path.exists(f"fold-{phase}.done"):', "continue"),
                seed_fold,
                f"steps = train(phase, {shared_model})",
                barrier,
                under("if RANK == 0:", 'open(f"fold-{phase}.done", "w").close()'),
                between,
            )
        elif shape == "two-stages":
            stages = under("for phase in range(2):", "steps = train(phase, model)", between)
            body = lines(seed, f"model = {shared_model}", stages)
        else:
            body = lines(seed, f"train(0, {shared_model})")
        self.define(under('if __name__ == "__main__":', *self._preparations, first, body, barrier, last))

    def finish(self):
        about = textwrap.fill(f"Seed {self.seed}, for {self.ranks} rank(s): {', '.join(self.idioms)}.", 116)
        standard = lines(*(f"import {name}" for name in ("collections", "json", "os", "random", "signal", "zlib")))
        variables = lines(*(f'os.environ["{name}"] = "{value}"' for name, value in self._variables.items()))
        imports = lines(*sorted(self._imports, key=lambda line: (line.startswith("from"), line)))
        constants = 'RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])'
        head = "\n\n".join(part for part in (f'"""{about}"""', standard, variables, imports, constants) if part)
        text = "\n\n\n".join([head, lines(PROBES), *self._definitions]) + "\n"
        return Script(self.seed, text, self.ranks, tuple(self.idioms), self._unprotected)


def write_net(draft):
    norm = draft.maybe("batch-norm", 0.2) and "nn.BatchNorm1d(6)"
    dropout = draft.maybe("dropout", 0.7) and "nn.Dropout(0.25)"
    layers = ", ".join(layer for layer in ("nn.Linear(4, 6)", norm, "nn.Tanh()", dropout) if layer)
    draft.define(f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.Sequential({layers})
                self.head = nn.Linear(6, 1)

            def forward(self, x):
                return self.head(self.body(x))
    """)


def pick_optimizer(draft):
    """A constructor's call, with `{}` for the parameters."""
    calls = {
        "sgd": "torch.optim.SGD({}, lr=0.03, momentum=0.9)",
        "adam": "torch.optim.Adam({}, lr=0.01)",
        "adamw": "torch.optim.AdamW({}, lr=0.01, amsgrad=True)",
        "rmsprop": "torch.optim.RMSprop({}, lr=0.005)",
    }
    return calls[draft.pick(dict.fromkeys(calls, 1))]


def scheduler_call(draft, interval):
    """The text that makes a scheduler of `optimizer`. `interval` is "step", "epoch" or "plateau"."""
    draft.need("from torch.optim import lr_scheduler")
    calls = {
        "step": (
            "CosineAnnealingLR(optimizer, T_max=40)",
            "LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 8))",
            "OneCycleLR(optimizer, max_lr=0.03, total_steps=100)",
        ),
        "epoch": ("StepLR(optimizer, step_size=1, gamma=0.7)", "MultiStepLR(optimizer, [1, 2], gamma=0.5)"),
        "plateau": ("ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.2)",),
    }
    return f"lr_scheduler.{draft.random.choice(calls[interval])}"
