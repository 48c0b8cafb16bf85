"""An optimizer's settings and its schedulers', which change together.

One rule takes new ones. The old and the new schedule are both run to the saved step. Where the saved value is the old
schedule's, the new schedule's takes its place. Where it is not, training has moved it: a learning rate keeps the
factor by which it was moved, and any other value stays.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from safelaunch import smallstate
from safelaunch.errors import UsageError
from safelaunch.saved import Saved, group_settings
from safelaunch.settings import Change

from ..slots.base import StatefulSlot, is_script_code
from ..slots.optimizer_slot import OptimizerSlot
from ..torch_adapter import local_optimizer
from . import replay
from .functions import functions_of, parts_of
from .replay import Group, Stand
from .values import ABSENT, Place, Values, assign, digest, label, leaves, look_up, plain, refusal, same, show

GROUPS = "param_groups"
_MOST_ORIGIN_BYTES = 1 << 16  # every commit copies them
_UNCOMPARED = ("_last_lr", "_step_count", "_is_initial", "_get_lr_called_within_step")
# Progress, and values that only repeat others.
_NO_SETTINGS = (
    *(*_UNCOMPARED, "last_epoch", "T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter"),
    *("base_lrs", "mode_worse", "default_min_lr", "verbose"),
)
_OF_ANY_OPTIMIZER = ("lr", "initial_lr", "weight_decay", "momentum", "betas", "eps")


@dataclass(frozen=True)
class Driver:
    """A scheduler, and where it is saved: in `slot`, or at `index` of the list that is that slot's state."""

    name: str
    scheduler: Any
    slot: StatefulSlot
    index: int | None = None

    @property
    def replays(self) -> bool:
        return isinstance(self.scheduler, LRScheduler) and not self.is_plateau

    @property
    def is_plateau(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)


def drives(candidate: object, optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is a scheduler of this optimizer, torch's or another library's."""
    if not (isinstance(candidate, LRScheduler) or re.search(r"[Ss]chedul|LR|[Ww]arm[Uu]p", type(candidate).__name__)):
        return False
    held = [item for v in getattr(candidate, "__dict__", {}).values() for item in (v if type(v) is list else [v])]
    return any(isinstance(o, torch.optim.Optimizer) and o.param_groups is optimizer.param_groups for o in held)


class OptimizerSchedule:
    """Make it before anything is restored."""

    def __init__(self, slot: OptimizerSlot, drivers: Sequence[Driver]) -> None:
        self.name, self.drivers, self._optimizer = slot.name, drivers, slot.target
        self._peers = next((driver.slot.peers for driver in drivers), None)
        self._replayed = [number for number, driver in enumerate(drivers) if driver.replays]
        # The script may also protect the parts of a scheduler, which only the whole steps.
        self._parts = {id(part) for driver in drivers for part in parts_of(driver.scheduler)[1:]}
        stand = Stand(replay.groups_of(self._optimizer), [driver.scheduler.state_dict() for driver in drivers])
        self._start = self._dump(tuple(stand))
        self.built = self._values(stand)
        self._kind = f"the class of `{self.name}`"
        self._kinds = f"the schedule of `{self.name}`"
        kinds = ("+".join(type(part).__name__ for part in parts_of(driver.scheduler)) for driver in drivers)
        self.facts = {self._kind: type(local_optimizer(self._optimizer)).__name__}
        self.facts[self._kinds] = ", ".join(kinds) or "none"
        for driver in drivers:
            self.facts |= functions_of(driver.name, driver.scheduler)

    @property
    def origin(self) -> bytes | None:
        """What a later launch needs to replay this schedule."""
        return self._start if self._replayed and len(self._start) <= _MOST_ORIGIN_BYTES else None

    def _dump(self, state: Any) -> bytes:
        return smallstate.dumps(state, lambda _: False, self._peers)[0]

    def _load(self, data: bytes) -> Stand:
        named = self._peers.named if self._peers else None
        return Stand(*smallstate.loads(data, lambda number, device: torch.empty(0), named=named))

    def _values(self, stand: Stand) -> dict[str, Values]:
        found = (((GROUPS, n, key), plain(v)) for n, group in enumerate(stand.groups) for key, v in group.items())
        values: dict[str, Values] = {self.name: {place: value for place, value in found if value is not ABSENT}}
        for driver, state in zip(self.drivers, stand.states, strict=True):
            values[driver.name] = {p: v for p, v in _comparable(state) if p and p[-1] not in _NO_SETTINGS}
        return values

    def read(self, saved: Saved) -> Stand:
        """Where the checkpoint stands. A scheduler that it lacks has the state None."""
        states = []
        for driver in self.drivers:
            state = None
            if saved.kinds.get(driver.slot.name) == driver.slot.kind:
                state = driver.slot.saved_state(saved, saved.shared[driver.slot.name])
            if state is not None and driver.index is not None:
                state = state[driver.index] if driver.index < len(state) else None
            states.append(state)
        return Stand(group_settings(saved.shared[self.name][1]), states)

    # A checkpoint that recorded no settings.

    def infer(self, saved: Stand, known: Mapping[str, Any]) -> dict[str, Values]:
        """What was built then, as far as the saved state and the `known` description of the call show."""
        found, is_torch = self._values(saved), not is_script_code(type(local_optimizer(self._optimizer)))
        then = {owner: dict(values) for owner, values in self.built.items()}
        for driver in self.drivers:
            # Which attributes of another library's scheduler are progress, only its description tells.
            ours = not any(is_script_code(type(part)) for part in parts_of(driver.scheduler))
            for place, new in self.built[driver.name].items():
                old = found[driver.name].get(place, new) if ours else known.get(label(driver.name, place), new)
                then[driver.name][place] = old
        for place, new in self.built[self.name].items():
            number, key = int(place[1]), place[2]
            if (old := found[self.name].get(place, ABSENT)) is ABSENT:
                continue
            group = saved.groups[number]
            if key == "lr" and (GROUPS, number, "initial_lr") not in self.built[self.name]:
                # A fit is described before it has an optimizer, but mostly has the rate among its hyperparameters.
                named = [v for name, v in known.items() if re.search(r"^[^.]+\.(lr|learning_rate)$", name)]
                named = named if len(saved.groups) == 1 else []
                candidates = [
                    v for v in (known.get(label(self.name, place)), *named, new) if isinstance(v, int | float)
                ]
                old = plain(group.get("initial_lr", self._before_plateaus(saved, number, candidates) or old))
            elif key == "lr" or (key in ("momentum", "betas") and "max_momentum" in group):
                old = new  # the schedule sets it
            elif not (is_torch or key in _OF_ANY_OPTIMIZER):
                old = known.get(label(self.name, place), new)
            then[self.name][place] = old
        return then

    def _before_plateaus(self, saved: Stand, number: int, candidates: Sequence[Any]) -> float | None:
        """The first rate of a group, if the saved one can have come from a candidate by reductions on plateaus."""
        rate = saved.rates()[number]
        for driver, state in zip(self.drivers, saved.states, strict=True):
            if driver.is_plateau and state is not None:
                floor = (state["min_lrs"][number:] or [0])[0]
                for first in candidates:
                    tries = range(min(_most_reductions(state), 200) + 1)
                    if any(math.isclose(max(first * state["factor"] ** k, floor), rate, rel_tol=1e-6) for k in tries):
                        return float(first)
        return None

    def check_inferred(self, saved: Stand, then: Mapping[str, Values]) -> None:
        """Raises UsageError if a new rate is to be taken, and the reductions so far cannot be told."""
        pairs = zip(self.drivers, saved.states, strict=True)
        if any(driver.is_plateau and state and _most_reductions(state) for driver, state in pairs):
            for number, rate in enumerate(saved.rates()):
                old, new = (values[self.name].get((GROUPS, number, "lr")) for values in (then, self.built))
                if not same(old, new) and same(old, rate):
                    why = (
                        "the checkpoint did not record its first learning rate, so the reductions on plateaus cannot "
                        "be told (after one launch without the flag, its present rate counts as the first)"
                    )
                    raise refusal(self.name, why)

    def trained(self, saved: Stand, then: Mapping[str, Values]) -> list[Place]:
        """The optimizer's settings that only the script can have moved from where they were `then`."""
        found = self._values(saved)[self.name]
        moved = [place for place, old in then[self.name].items() if not same(found.get(place, old), old)]
        return [place for place in moved if not (self.drivers and place[-1] == "lr")]

    # Comparing.

    def differing(self, then: Mapping[str, Values], saved: Stand) -> list[tuple[str, Place]]:
        """A setting that only one side has is in force as it is, unless the restore would remove it."""
        found = []
        for owner, values in self.built.items():
            for place, new in values.items():
                if place in then.get(owner, {}):
                    is_new = not same(then[owner][place], new)
                else:
                    is_new = owner == self.name and int(place[1]) < len(saved.groups)
                    is_new = is_new and place[2] not in (*saved.groups[int(place[1])], *self._optimizer.defaults)
                # A scheduler has made the first `lr` out of `initial_lr`.
                if is_new and not (owner == self.name and place[2] == "lr" and (*place[:2], "initial_lr") in values):
                    found.append((owner, place))
        return found

    def kept(self, then: Mapping[str, Values], saved: Stand) -> list[Change]:
        changes, found = [], self._values(saved)[self.name]
        for owner, place in self.differing(then, saved):
            old, note = then.get(owner, {}).get(place, ABSENT), ""
            if owner == self.name and not self.drivers and not same(found.get(place, old), old):
                note = f"the script had set it to {show(found[place])}, and a value that it sets again is in force"
            changes.append(Change.of(label(owner, place), show(old), show(self.built[owner][place]), "kept", note))
        return changes

    # Taking.

    def take(
        self, then: Mapping[str, Values], facts: Mapping[str, str], origin: bytes | None, saved: Stand, stirred: bool
    ) -> tuple[list[Change], Stand | None]:
        """The differences, and where training goes on from. None if from `saved`. Raises UsageError.

        With `stirred` something else has changed, which a function of the scheduler's may read unseen.
        """
        differing = self.differing(then, saved)
        remade = [name for name, text in self.facts.items() if facts.get(name, text) != text]
        if not facts and len(self._replayed) == len(self.drivers):  # the old functions are not known, so may be others
            remade = [name for name in self.facts if name not in (self._kind, self._kinds)]
        is_lambda = [type(self.drivers[number].scheduler) for number in self._replayed] == [LambdaLR]
        if not (differing or remade or (stirred and is_lambda)):
            return [], None
        self._check(then, facts, differing, saved)
        start, found = self._load(self._start), self._values(saved)[self.name]
        old = Stand([{} for _ in start.groups], [])
        for place, value in then.get(self.name, {}).items():
            if int(place[1]) < len(old.groups):
                old.groups[int(place[1])][str(place[2])] = value
        new, states = start, list(saved.states)
        is_scheduled = bool(remade) or any(
            owner != self.name
            or re.search("lr|momentum", str(place[2]))
            or not same(found.get(place), then[owner].get(place))
            for owner, place in differing
        )
        if self.drivers and (is_scheduled or is_lambda):
            self._check_schedule(differing, saved, start)
            if self._replayed:
                old, new = self._replay(old, None if remade or is_lambda else origin, saved, is_lambda)
                for number, state in zip(self._replayed, new.states, strict=True):
                    states[number] = state
        for number, driver in enumerate(self.drivers):
            for place in (place for owner, place in differing if owner == driver.name and driver.is_plateau):
                assign(states[number], place, look_up(start.states[number], place))
                states[number]["default_min_lr"] = start.states[number].get("default_min_lr")

        groups = [dict(group) for group in saved.groups]
        for number, group in enumerate(groups[: len(new.groups)]):
            added = [str(p[2]) for owner, p in differing if owner == self.name and p[1] == number and p not in found]
            group.update((key, new.groups[number][key]) for key in added)
            self._merge(number, group, old.groups[number], new.groups[number], states)
        merged = Stand(groups, states)
        for before, state in zip(saved.states, states, strict=True):
            if isinstance(before, dict) and same(plain(before.get("_last_lr")), saved.rates()):
                state["_last_lr"] = [group["lr"] for group in self._load(self._dump((groups, []))).groups]
        return self._taken(then, differing, saved, merged), merged

    def _merge(self, number: int, group: Group, old: Group, new: Group, states: Sequence[Any]) -> None:
        for key in old.keys() & new.keys() & group.keys():
            before, after, present = plain(old[key]), plain(new[key]), plain(group[key])
            if key == "lr" and not self.drivers and "initial_lr" in old.keys() & new.keys():
                before, after = plain(old["initial_lr"]), plain(new["initial_lr"])  # its scheduler is not protected
            if same(before, after):
                continue
            if key == "lr" and before and "initial_lr" in group.keys() - new.keys():
                # A scheduler that is made after `protect` starts from this.
                group["initial_lr"] = group["initial_lr"] * (after / before)
            plateaus = [state for driver, state in zip(self.drivers, states, strict=True) if driver.is_plateau]
            if key == "lr" and not before and self.drivers and (present or plateaus):
                raise refusal(self.name, "the old schedule is at 0, so what else has lowered the rate cannot be told")
            if same(present, before):
                value = after if key == "lr" else new[key]
            elif key == "lr" and before:
                value = after * (present / before)
                value = max([value, *(min(state["min_lrs"][number], after) for state in plateaus)])
            else:
                continue
            is_tensor = key == "lr" and isinstance(new[key], torch.Tensor)
            group[key] = torch.full_like(new[key], value) if is_tensor else value

    def _taken(
        self, then: Mapping[str, Values], differing: list[tuple[str, Place]], saved: Stand, merged: Stand
    ) -> list[Change]:
        changes, before, after = [], self._values(saved)[self.name], self._values(merged)[self.name]
        for owner, place in differing:
            old, new = then.get(owner, {}).get(place, ABSENT), self.built[owner][place]
            texts = label(owner, place), show(old), show(new)
            stays = owner == self.name and same(before.get(place), after.get(place)) and not same(after.get(place), new)
            if stays and not (self.drivers and place[2] in ("lr", "momentum", "betas")):
                changes.append(Change.of(*texts, "progress", f"the script has set it to {show(after.get(place))}"))
            else:
                changes.append(Change.of(*texts, "taken"))
        for number, (old, new) in enumerate(zip(saved.rates(), merged.rates(), strict=True)):
            place = (GROUPS, number, "lr")
            if not same(old, new) and not ((self.name, place) in differing and same(new, self.built[self.name][place])):
                name = f"{label(self.name, place)} at this step"
                changes.append(Change.of(name, f"{old:.6g}", f"{new:.6g}", "taken"))
        return changes

    def _check(
        self, then: Mapping[str, Values], facts: Mapping[str, str], differing: list[tuple[str, Place]], saved: Stand
    ) -> None:
        """Refuse what the saved moments, or the saved schedulers, could not serve."""
        was, now = facts.get(self._kind, self.facts[self._kind]), self.facts[self._kind]
        if was != now and {was, now} != {"Adam", "AdamW"}:
            raise refusal(self.name, f"its saved state is that of {was}, and not of {now}")
        was, now = facts.get(self._kinds, self.facts[self._kinds]), self.facts[self._kinds]
        roles = [["Plateau" in kind for kind in kinds.split(", ") if kind != "none"] for kinds in (was, now)]
        if roles[0] != roles[1] or any(state is None for state in saved.states):
            raise refusal(self.name, f"the progress of its old schedule ({was}) says nothing of the new one's ({now})")
        for owner, place in differing:
            key, was_off = place[-1], not then.get(owner, {}).get(place)
            needs_state = key in ("amsgrad", "centered") or (key == "momentum" and self.facts[self._kind] != "SGD")
            if owner == self.name and ((needs_state and was_off) or key in ("fused", "capturable", "differentiable")):
                raise refusal(self.name, f"the new `{key}` needs other state for each parameter than was saved")

    def _check_schedule(self, differing: list[tuple[str, Place]], saved: Stand, start: Stand) -> None:
        if len(saved.groups) != len(start.groups):
            raise refusal(self.name, "it has other parameter groups than the script builds its schedule for")
        counts = {replay.steps_made(saved.states[number]) for number in self._replayed} - {0}
        for driver, state, built in zip(self.drivers, saved.states, start.states, strict=True):
            changed = [place[-1] for owner, place in differing if owner == driver.name]
            if driver.slot.large or not (driver.replays or driver.is_plateau):
                why = "holds large tensors" if driver.slot.large else "is no torch LRScheduler"
                raise refusal(driver.name, f"it {why}, so its new schedule cannot be run to this step")
            if id(driver.scheduler) in self._parts:
                raise refusal(driver.name, "it is protected both by itself and as a part of another scheduler")
            if driver.is_plateau and "mode" in changed:
                raise refusal(driver.name, "its best value so far means nothing in the other mode")
            if driver.is_plateau and built["last_epoch"]:
                raise refusal(driver.name, "the script has loaded progress into it, which hides the first rate")
            is_idle = replay.steps_made(state) and not same(plain(state.get("_last_lr")), saved.rates())
            if driver.replays and changed and len(counts) > 1 and is_idle:
                why = (
                    "the script steps it only at times, and might have at others; use SequentialLR or ChainedScheduler"
                )
                raise refusal(driver.name, why)

    def _replay(self, built: Stand, origin: bytes | None, saved: Stand, is_lambda: bool) -> tuple[Stand, Stand]:
        """The old and the new schedule at the saved step. Without its `origin`, the old one is read off `saved`."""
        schedulers = [self.drivers[number].scheduler for number in self._replayed]
        name, target = self.drivers[self._replayed[0]].name, self._own(saved)
        if origin is None and not is_lambda and len(schedulers) < len(self.drivers):
            raise refusal(name, "its old schedule is not known, and so cannot be told from the reductions on plateaus")

        def counts(data: bytes) -> list[int]:
            pairs = zip(self._own(self._load(data)).states, target.states, strict=True)
            made = [(replay.steps_made(first), replay.steps_made(last)) for first, last in pairs]
            if any(first is None or last is None or last < first for first, last in made):
                raise refusal(name, "its saved state does not show how often it has been stepped since it was built")
            return [(last or 0) - (first or 0) for first, last in made]

        def run(data: bytes, order: tuple[bool, bool]) -> Stand:
            stand = replay.run(self._optimizer, schedulers, self._own(self._load(data)), counts(data), order)
            return self._load(self._dump(tuple(stand)))

        try:
            orders = replay.orders(counts(self._start))
            olds = [run(origin, order) if origin else None for order in orders]
            news = [run(self._start, order) for order in orders]
        except UsageError:
            raise
        except Exception as error:
            raise refusal(name, f"it cannot be run to this step ({type(error).__name__}: {error})") from error
        finally:
            replay.put(self._optimizer, schedulers, self._own(self._load(self._start)))
        pairs = [(old or self._read_off(built, new, target), new) for old, new in zip(olds, news, strict=True)]
        pairs = [pair for pair in pairs if same(pair[0].rates(), saved.rates())] or pairs
        if not all(same(a.rates(), b.rates()) for pair in pairs for a, b in zip(pair, pairs[0], strict=True)):
            raise refusal(name, "the rate depends on the order in which the script steps its schedulers")
        if origin and not all(map(_stand_alike, pairs[0][0].states, target.states)):
            why = "plain calls of step() do not lead to its saved state; the script passes it an epoch, or edits it"
            raise refusal(name, why)
        return pairs[0]

    def _own(self, stand: Stand) -> Stand:
        return Stand(stand.groups, [stand.states[number] for number in self._replayed])

    def _read_off(self, built: Stand, new: Stand, saved: Stand) -> Stand:
        """The old schedule's values are the saved ones, and its rate is the last that its one scheduler gave."""
        groups = [dict(group) for group in built.groups]
        rates = saved.states[0].get("_last_lr") if len(saved.states) == 1 else None
        starts = self._load(self._start).groups
        for number, (group, start, now) in enumerate(zip(groups, starts, new.groups, strict=True)):
            driven = [key for key in start if not same(plain(start[key]), plain(now[key]))]
            driven += ["momentum", "betas"] * ("max_momentum" in start)
            group.update((key, value) for key, value in saved.groups[number].items() if key in (*driven, "lr"))
            group.update({"lr": rates[number]} if rates else {})
        return Stand(groups, [])

    def amend(self, saved: Saved, merged: Stand) -> list[str]:
        """Make `saved` restore `merged`. Returns the names of the slots whose state that has changed."""
        captured = saved.shared[self.name]
        saved.shared[self.name] = (captured[0], smallstate.dumps(merged.groups, lambda _: False)[0], *captured[2:])
        small = [(d, state) for d, state in zip(self.drivers, merged.states, strict=True) if not d.slot.large]
        for driver, state in small:
            if driver.index is not None:
                states = driver.slot.saved_state(saved, saved.shared[driver.slot.name])
                states[driver.index], state = state, states
            saved.shared[driver.slot.name] = b"[]", self._dump(state)
        return [self.name, *(driver.slot.name for driver, _ in small)]


def _comparable(state: Any) -> Iterator[tuple[Place, Any]]:
    """A scheduler's values. A long table of rates is known by its digest."""
    for place, value in leaves(state):
        if (found := plain(value)) is not ABSENT:
            yield place, found
        elif isinstance(items := value.tolist() if hasattr(value, "tolist") else value, list | tuple) and all(
            plain(item) is not ABSENT for item in items
        ):
            yield place, f"{len(items)} values ({digest(list(map(plain, items)))})"


def _stand_alike(first: Any, second: Any) -> bool:
    ours, theirs = dict(_comparable(first)), dict(_comparable(second))
    return all(same(value, theirs.get(place, value)) for place, value in ours.items() if place[-1] not in _UNCOMPARED)


def _most_reductions(plateau: Mapping[str, Any]) -> int:
    """How often a ReduceLROnPlateau with this state can have lowered the rate."""
    return max(0, int(plateau["last_epoch"] - 1) // int(plateau["patience"] + 1))
