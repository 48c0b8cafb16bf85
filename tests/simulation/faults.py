"""The faults, and the storms in which a seed's mix of them comes."""

import signal

from .memory import flipped

IN_THE_SCRIPT = ("exception", "exception with clean-up", "exception in the update", "NaN", "hang", "SIGSTOP")
OF_WRITERS = ("stalled writer", "failing writer", "dying writer")
OF_STORAGE = ("storage stall", "slow storage", "storage error", "read error", "full disk")
FLIPS = ("flip in memory", "flip on the storage", "flip in a mirror")
ON_ONE_NODE = (
    *(*IN_THE_SCRIPT, "SIGKILL", "abort", *OF_WRITERS, *OF_STORAGE),
    *("flip in memory", "flip on the storage", "crash", "pause", "freeze", "signal", "sickness", "slow check"),
)
BETWEEN_NODES = (
    *("silent loss", "partition", "stalled links", "absent store", "forgetful store", "newcomer"),
    *("cut channel", "flip in transit", "flip in a mirror"),
)
KINDS = (*ON_ONE_NODE, *BETWEEN_NODES)
# Among all kinds, some other fault nearly always excuses the memory tiers. So a share of the seeds has only these.
OF_THE_TIERS = (
    ("exception", "storage stall"),
    ("SIGKILL", "crash", "silent loss"),
    ("exception", "sickness", "slow check"),
    ("exception", "crash", "cut channel", "flip in transit", "flip in memory", "flip in a mirror"),
)

# The capitalised ones are orders to a worker. Publishing counts twice, since fencing is for a leader that stops there.
MOMENTS = (
    *("Notice", "Digest", "Write", "Assign", "Release"),
    *("publish", "publish", "prune", "claim", "verify", "record", "start", "finish"),
    *("hold", "copy", "rescued", "mirror", "store", "store", "restore", "examine"),
)


class Faults:
    """Plants faults. One is counted when it strikes, which a fault that waits for a writer, say, may never do."""

    def __init__(self, job):
        self._job, self._world, self._truth, self._random = job, job.world, job.truth, job.world.random
        self._armed, self._healed = [], False
        job.moments.subscribe(self._on_moment)

    def rage(self, seconds):
        """Storms for this long. Each seed has its own kinds, their weights, and its own pace."""
        random = self._random
        kinds = KINDS if self._job.setup.most > 1 else ON_ONE_NODE
        if self._world.chance(0.25):
            kinds = [kind for kind in random.choice(OF_THE_TIERS) if kind in kinds]
        else:
            kinds = random.sample(kinds, random.randint(2, len(kinds)))
        weights, pause = [random.uniform(0.2, 1) for _ in kinds], random.uniform(5, 20)

        def storm():
            if not self._healed:
                first, *others = random.choices(kinds, weights, k=random.choice((1, 2, 2, 3, 4, 5)))
                self.plant(first)
                for kind in others:
                    if self._world.chance(0.7):
                        self.arm(random.choice(MOMENTS), lambda machine, kind=kind: self._plant_near(kind, machine))
                    else:
                        self._world.after(random.expovariate(0.5), lambda kind=kind: self.plant(kind))
                self._world.after(random.expovariate(1 / pause), storm)

        self._world.after(random.uniform(1, 12), storm)
        self._world.after(seconds, self.heal)

    def heal(self):
        """No more faults begin. Those that last end by themselves."""
        self._healed, self._armed = True, []

    def arm(self, moment, action):
        """Call `action` with the machine on which that moment next comes."""
        self._armed.append((moment, action))

    def _on_moment(self, moment, machine):
        for entry in [entry for entry in self._armed if entry[0] == moment]:
            self._armed.remove(entry)
            self._world.after(0, lambda action=entry[1]: action(machine))

    def _plant_near(self, kind, machine):
        delay = 0 if self._world.chance(0.7) else self._random.expovariate(10)
        self._world.after(delay, lambda: self.plant(kind, machine if self._world.chance(0.7) else None))

    def plant(self, kind, machine=None, seconds=None, rank=None):
        """What is not given is drawn. Half of the faults go to a leader."""
        random, living = self._random, self._job.living()
        leaders = [found for found in living if found.leads]
        if self._healed or not living or (machine is not None and not machine.agent.alive):
            return
        machine = machine or random.choice(leaders if leaders and self._world.chance(0.5) else living)
        if seconds is None:
            seconds = random.choice((random.uniform(0.2, 3), random.uniform(3, 12), random.uniform(12, 45)))
            if kind in ("storage stall", "stalled writer") and self._world.chance(0.2):
                seconds += self._job.setup.rescue_timeout
        if kind in (*IN_THE_SCRIPT, *OF_WRITERS, "SIGKILL", "abort"):
            self._plant_in_rank(kind, machine, rank, seconds)
        elif kind in OF_STORAGE:
            self._plant_in_storage(kind, living if self._world.chance(0.3) else [machine], seconds)
        elif kind in FLIPS:
            self._flip(kind, machine)
        elif kind in ("cut channel", "flip in transit"):
            self._plant_in_channel(kind, machine, seconds)
        elif self._plant_in_cluster(kind, machine, seconds) is not False:
            self._truth.note_fault(kind, f"{machine.node.host}, {seconds:.1f} s")
            if kind in ("pause", "freeze", "partition") and seconds > 12 and self._world.chance(0.7):
                self._world.after(random.uniform(0, 8), self._job.add_newcomer)  # the scheduler gives the node up

    def _plant_in_rank(self, kind, machine, number, seconds):
        workers = machine.host.workers
        ranks = (
            [rank for rank in workers.ranks.values() if rank.alive and number in (None, rank.rank)] if workers else []
        )
        if not ranks:
            if kind in (*IN_THE_SCRIPT, *OF_WRITERS):
                self.arm("start", lambda machine: self.plant(kind, machine))
            return
        rank = self._random.choice(ranks)

        def struck():
            self._truth.note_fault(kind, f"rank {rank.rank} of attempt {rank.attempt.number}")

        if kind in ("SIGKILL", "abort"):
            struck()
            rank.attempt.note_cause(rank, "signal", "SIGKILL" if kind == "SIGKILL" else "SIGABRT")
            rank.die(-signal.SIGKILL if kind == "SIGKILL" else -signal.SIGABRT)
        else:
            rank.plant(kind, struck, seconds)

    def _plant_in_storage(self, kind, machines, seconds):
        once = [f"{[machine.node.host for machine in machines]}, {seconds:.1f} s"]
        for machine in machines:
            machine.storage.trouble(kind, seconds, lambda: once and self._truth.note_fault(kind, once.pop()))

    def _plant_in_channel(self, kind, machine, seconds):
        def struck():
            self._truth.tiers.note_channel_trouble(self._world.now)
            self._truth.note_fault(kind, f"{machine.node.host}, {seconds:.1f} s")

        machine.channel.cut(seconds, struck) if kind == "cut channel" else machine.channel.flip_next(struck)

    def _flip(self, kind, machine):
        """If there is nothing to spoil, it waits for a moment at which there is."""
        truth, workers = self._truth, machine.host.workers
        if kind == "flip in memory" and (found := machine.host.held.flip(self._random)) is not None:
            truth.tiers.note_flip(found[0])
            truth.note_fault(kind, f"{'/'.join(found)} on {machine.node.host}")
        elif kind == "flip in a mirror" and workers and (rank := workers.copies.flip(self._random)) is not None:
            truth.tiers.note_flip(None)
            truth.note_fault(kind, f"rank {rank}'s share on {machine.node.host}")
        elif kind == "flip on the storage" and (names := [n for n in truth.published if n not in truth.spoilt]):
            path = self._random.choice(sorted((truth.run_dir / "checkpoints" / names[-1]).iterdir()))
            path.write_bytes(flipped(path.read_bytes() or b" ", self._random))
            truth.note_damage(names[-1])
            truth.note_fault(kind, f"{names[-1]}/{path.name}")
        else:
            moment = {"flip in memory": "hold", "flip in a mirror": "Notice"}.get(kind, "Release")
            self.arm(moment, lambda machine: self._plant_near(kind, machine))

    def _plant_in_cluster(self, kind, machine, seconds):
        """False if there was nothing to strike."""
        job, random = self._job, self._random
        match kind:
            case "crash" | "silent loss":
                machine.crash(silently=kind == "silent loss")
            case "pause" | "freeze":
                machine.pause(seconds, with_workers=kind == "freeze")
            case "signal":
                for target in job.living() if seconds > 3 and self._world.chance(0.2) else [machine]:
                    target.signal(signal.SIGTERM, random.choice((seconds, job.setup.rescue_timeout)))
            case "sickness":
                for target in job.living() if self._world.chance(0.2) else [machine]:
                    target.sickness = "planted sickness"
                return job.setup.checks_health
            case "slow check":
                machine.check_seconds = min(seconds, 10)
                return job.setup.checks_health
            case "partition":
                others = [other for other in job.living() if other is not machine]
                self.partition([machine, *random.sample(others, random.randint(0, len(others) // 2))], seconds)
            case "stalled links":
                return self._stall_links(machine, seconds)
            case "absent store":
                job.store.go_down(seconds)
            case "forgetful store":
                job.store.forget()
            case "newcomer":
                return job.add_newcomer()
        return True

    def partition(self, machines, seconds):
        """They keep each other and the storage, and lose all others and the store."""
        self._job.fabric.partition(machines, seconds)
        for machine in machines:
            self._truth.note_trouble(machine, seconds)

    def _stall_links(self, machine, seconds):
        """Each direction of each link by itself, so that they are released in any order."""
        sockets = [end for socket in machine.network.sockets for end in (socket, socket.peer)]
        stalled = [socket for socket in sockets if self._world.chance(0.6)]
        for socket in stalled:
            socket.stall(stall := self._random.uniform(0, min(seconds, 12)))
            self._truth.note_trouble(socket.machine, stall)
            self._truth.note_trouble(socket.peer.machine, stall)
        return bool(stalled)
