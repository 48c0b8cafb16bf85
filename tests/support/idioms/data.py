"""Datasets and loaders. Every rank gets the same number of batches, and no batch has fewer than two samples."""

from dataclasses import dataclass

from .script import lines, under

OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HOME": "hf-home",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "LITDATA_CACHE_DIR": "litdata-cache",
}
FEWEST_BATCHES = 4

_POINTS = """
    def make_points(count, seed):
        x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
        return x, x.sum(1, keepdim=True).sin()
"""
_AUGMENTED = """
    class Augmented(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + 0.1 * {noise}, y
"""
_COUNTING = '''
    class CurriculumLoader(DataLoader):
        """Its inputs grow with each pass."""

        passes = 0

        def __iter__(self):
            self.passes += 1
            for x, y in super().__iter__():
                yield x * (1 + 0.1 * self.passes), y
'''
_SAVING = '''
    class ReshufflingLoader(DataLoader):
        """Shuffles whole batches by its own count of epochs, and can say where it is."""

        finished = served = 0
        restored = False

        def __iter__(self):
            if not self.restored:
                self.served = 0
            self.restored = False
            order = list(self.batch_sampler)
            random.Random(self.finished).shuffle(order)
            for indices in order[self.served :]:
                self.served += 1
                yield self.collate_fn([self.dataset[index] for index in indices])
            self.finished, self.served = self.finished + 1, 0

        def state_dict(self):
            return {"finished": self.finished, "served": self.served}

        def load_state_dict(self, state):
            self.finished, self.served, self.restored = state["finished"], state["served"], True
'''
_STREAM = """
    class Stream(IterableDataset):
        def __init__(self, x, y):
            self.samples = list(zip(x, y))

        def __iter__(self):
            worker = get_worker_info()
            mine = self.samples[worker.id :: worker.num_workers] if worker else list(self.samples)
            yield from {order}
"""
_ROWS = """
    def rows(shards, seed=0):
        for shard in shards:
            for x, y in zip(*make_points({count}, 1000 * seed + shard)):
                yield {{"x": x.tolist(), "y": y.tolist()}}
"""
_JSON_FILES = """
    def write_files():
        for shard in range(2 * WORLD):
            with open(f"rows-{RANK}-{shard}.jsonl", "w") as file:
                file.writelines(json.dumps(row) + "\\n" for row in rows([shard]))
"""
_CHUNKS = """
    def write_chunks():
        if not os.path.exists(f"chunks-{{RANK}}/index.json"):
            writer = BinaryWriter(f"chunks-{{RANK}}", chunk_size=4)
            for index, (x, y) in enumerate(zip(*make_points({count} * WORLD, 0))):
                writer[index] = {{"x": x, "y": y}}
            writer.done()
            writer._merge_no_wait()  # `merge` would wait for the other ranks, which write their own copies
"""


@dataclass(frozen=True)
class Data:
    """What a loop must know of the loader that the script's `make_loader(seed)` returns."""

    sized: bool = True
    keyed: bool = False  # a batch is a dict
    set_epoch: str = ""  # the line with which the script tells `loader` its `epoch`
    seed_batches: bool = False  # its workers draw random numbers
    sharded: bool = True  # each rank reads its own data, so Lightning must not add a sampler

    @property
    def unpack(self):
        return 'x, y = batch["x"], batch["y"]' if self.keyed else "x, y = batch"


def write_points(draft):
    draft.need("from torch.utils.data import DataLoader, TensorDataset")
    draft.define(_POINTS)


def write_loader(draft, lightning):
    write_points(draft)
    kind = draft.pick(
        {
            "ordered": 6,
            "shuffled": 20,
            "own-generator": 8,
            "distributed-sampler": 18,
            "weighted-sampler": 6,
            "batch-sampler": 6,
            "iterable": 10,
            "counting-subclass": 2,
            "saving-subclass": 3,
            "stateful-shuffled": 8,
            "stateful-stream": 6,
            "hf-stream": 4,
            "litdata": 3,
        }
    )
    workers = ""
    if "subclass" not in kind and draft.maybe("workers", 0.25):
        workers = f", num_workers={draft.random.choice((1, 2))}"
        workers += ", persistent_workers=True" * draft.maybe("persistent-workers", 0.4)
    if kind.startswith("stateful"):
        draft.need("from torchdata.stateful_dataloader import StatefulDataLoader")
    writers = {"iterable": _stream, "stateful-stream": _stream, "hf-stream": _hugging_face, "litdata": _litdata}
    body, data = writers.get(kind, _map_style)(draft, kind, workers, lightning)
    draft.define(under("def make_loader(seed):", body))
    return data


def write_validation_loader(draft):
    write_points(draft)
    options = {
        "validation-in-order": "",
        "validation-shuffled": ", shuffle=True",
        "validation-workers": ", num_workers=1",
        "validation-persistent-workers": ", num_workers=1, persistent_workers=True",
    }
    chosen = options[draft.pick(dict(zip(options, (5, 1, 1, 3), strict=True)))]
    loader = f"DataLoader(TensorDataset(*make_points(8 * WORLD, 999)), batch_size=4{chosen})"
    draft.define(under("def make_validation_loader():", f"return {loader}"))


def _map_style(draft, kind, workers, lightning):
    count = draft.random.choice((16, 18, 20, 22))
    dataset = "TensorDataset"
    # Under Lightning, random numbers in workers need a callback, and these scripts are to stay unchanged.
    if not (lightning and workers) and draft.maybe("augmentation", 0.25):
        noise = draft.random.choice(("torch.randn(4)", "random.random()", "float(np.random.rand())"))
        draft.define(_AUGMENTED.format(noise=noise))
        dataset = "Augmented"
    injected = lightning and kind in ("ordered", "shuffled")
    whole = injected or kind == "distributed-sampler"
    points = f"{count} * WORLD, seed" if whole else f"{count}, 10 * seed + RANK"
    loader, sampler, set_epoch = "DataLoader", "", ""
    options = "batch_size=4" + ", drop_last=True" * draft.chance(0.2)
    if kind in ("shuffled", "stateful-shuffled"):
        loader = "DataLoader" if kind == "shuffled" else "StatefulDataLoader"
        options += ", shuffle=True"
    elif kind == "own-generator":
        options += ", shuffle=True, generator=torch.Generator().manual_seed(seed)"
    elif kind == "distributed-sampler":
        draft.need("from torch.utils.data import DistributedSampler")
        sampler = "DistributedSampler(dataset, num_replicas=WORLD, rank=RANK)"
        if not lightning and draft.maybe("set-epoch", 0.6):
            set_epoch = "loader.sampler.set_epoch(epoch)"
    elif kind == "weighted-sampler":
        draft.need("from torch.utils.data import WeightedRandomSampler")
        sampler = "WeightedRandomSampler(torch.linspace(1, 3, len(dataset)), len(dataset))"
    elif kind == "batch-sampler":
        draft.need("from torch.utils.data import BatchSampler, RandomSampler")
        options = "batch_sampler=BatchSampler(RandomSampler(dataset), 4, drop_last=False)"
    elif kind == "counting-subclass":
        draft.define(_COUNTING)
        loader = "CurriculumLoader"
    elif kind == "saving-subclass":
        draft.define(_SAVING)
        loader = "ReshufflingLoader"
    body = lines(
        f"dataset = {dataset}(*make_points({points}))",
        sampler and f"sampler = {sampler}",
        f"return {loader}(dataset, {options}{sampler and ', sampler=sampler'}{workers})",
    )
    return body, Data(set_epoch=set_epoch, seed_batches=bool(workers) and dataset == "Augmented", sharded=not injected)


def _stream(draft, kind, workers, lightning):
    draft.need("from torch.utils.data import IterableDataset, get_worker_info")
    # A `StatefulDataLoader` cannot bring back an order that its dataset drew and does not save.
    shuffles = kind == "iterable" and not (lightning and workers) and draft.maybe("stream-shuffles", 0.3)
    draft.define(_STREAM.format(order="random.sample(mine, len(mine))" if shuffles else "mine"))
    loader = "DataLoader" if kind == "iterable" else "StatefulDataLoader"
    points = f"make_points({draft.random.choice((16, 20))}, 10 * seed + RANK)"
    body = f"return {loader}(Stream(*{points}), batch_size=4{workers})"
    return body, Data(sized=False)


def _hugging_face(draft, kind, workers, lightning):
    draft.export(**{name: value for name, value in OFFLINE.items() if name.startswith("HF_")})
    draft.need("import datasets", "from datasets.distributed import split_dataset_by_node")
    draft.define(_ROWS.format(count=draft.random.choice((8, 12))))
    if draft.maybe("hf-files", 0.4):
        draft.define(_JSON_FILES)
        draft.prepare("write_files()")
        source = """
            files = [f"rows-{RANK}-{shard}.jsonl" for shard in range(2 * WORLD)]
            dataset = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
        """
    else:
        source = """
            arguments = {"shards": list(range(2 * WORLD)), "seed": seed}
            dataset = datasets.IterableDataset.from_generator(rows, gen_kwargs=arguments)
        """
    shuffles = draft.maybe("hf-shuffle-buffer", 0.5)
    loader = "DataLoader"
    # Hugging Face documents that a saved state leaves out the shuffle buffer.
    if not shuffles and draft.maybe("hf-stateful", 0.6):
        draft.need("from torchdata.stateful_dataloader import StatefulDataLoader")
        loader = "StatefulDataLoader"
    body = lines(
        source,
        "dataset = split_dataset_by_node(dataset, rank=RANK, world_size=WORLD)",
        shuffles and "dataset = dataset.shuffle(seed=seed, buffer_size=6)",
        f'return {loader}(dataset.with_format("torch"), batch_size=4{workers})',
    )
    return body, Data(sized=False, keyed=True, set_epoch="loader.dataset.set_epoch(epoch)" * shuffles)


def _litdata(draft, kind, workers, lightning):
    draft.export(**{name: value for name, value in OFFLINE.items() if name.startswith("LITDATA_")})
    draft.need(
        "from litdata import StreamingDataLoader, StreamingDataset", "from litdata.streaming.writer import BinaryWriter"
    )
    draft.define(_CHUNKS.format(count=draft.random.choice((16, 24))))
    draft.prepare("write_chunks()")
    body = f"""
        dataset = StreamingDataset(f"chunks-{{RANK}}", shuffle=True, seed=seed)
        return StreamingDataLoader(dataset, batch_size=4{workers})
    """
    return body, Data(keyed=True)
