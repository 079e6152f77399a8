"""Context, tensor and sequence parallelism on CPUs: activations against one rank, and speed against torch.

torch's own context parallelism has only CUDA's attention kernels, so it does not run on gloo. Both of our
exchanges are compared with an all-to-all written by hand with torch's differentiable collectives.
"""

import argparse
import multiprocessing
import os
import tempfile
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median, quantiles
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as styles
from torch.utils.data import DataLoader

from autostage import placement
from autostage.api.documents.assignment import Assignment
from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.runtime import Training, local
from autostage.runtime.host.allocator import keep_freed_memory
from autostage.runtime.host.cores import core_shares
from autostage.runtime.torch_private import TorchDispatchMode, tree_leaves
from autostage.runtime.tracer.trace import trace
from autostage.runtime.trainer.loop import Trainer, TrainerCallbacks
from autostage.runtime.worker.rendezvous import join_gang
from benchmarks.training.turns import RANKS, Contender, take_turns

WIDTH, HEAD_WIDTH, LAYERS, VOCABULARY = 256, 64, 2, 1024
SPEED_TOKENS, MEMORY_TOKENS, MEMORY_RANKS = 1024, 4096, 4
LAYOUTS: dict[str, dict[str, Any]] = {
    "tensor": {"tensor": RANKS, "sequence": False},
    "sequence": {"tensor": RANKS, "sequence": True},
    "all-to-all": {"context": RANKS, "contextExchange": "all-to-all"},
    "ring": {"context": RANKS, "contextExchange": "ring"},
}


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.attend = partial(F.scaled_dot_product_attention, is_causal=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = (
            part(x).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)
            for part in (self.query, self.key, self.value)
        )
        return self.out(self.attend(*heads).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.attention, self.second = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.first(x))
        return x + self.down(F.gelu(self.up(self.second(x))))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)))

    def forward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.head(self.layers(self.embed(ids))).flatten(0, 1), labels.flatten())


def _dataset(tokens: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    rows = torch.randint(VOCABULARY, (8, tokens + 1), generator=torch.Generator().manual_seed(0))
    return [(row[:-1], row[1:]) for row in rows]


def job(tokens: int, referee: str = "") -> Training:
    def optimizer(named: Any) -> torch.optim.Optimizer:
        built = torch.optim.AdamW(named, lr=1e-4)
        return take_turns(built, referee) if referee else built

    return Training(Decoder, _dataset(tokens), optimizer)


class _LiveBytes(TorchDispatchMode):
    """Follows the memory of the tensors that are made while it is on."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._seen: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        given = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        for storage in (t.untyped_storage() for t in tree_leaves(result) if isinstance(t, torch.Tensor)):
            if id(storage) not in given | self._seen:
                self._add(id(storage), storage.nbytes())
                weakref.finalize(storage, self._add, id(storage), -storage.nbytes())
        return result

    def _add(self, key: int, size_bytes: int) -> None:
        self._seen ^= {key}
        self.now += size_bytes
        self.peak = max(self.peak, self.now)


def _assignment(tokens: int, steps: int, pins: dict[str, Any], graphs: dict[int, Any]) -> Assignment:
    """Every layout runs the same ops, eagerly and on one sample."""
    spec = JobSpec.model_validate(
        {
            "entrypoint": "benchmarks.context:job",
            "params": {"tokens": tokens},
            "training": {"steps": steps, "globalBatchSize": 1, "fuse": False, "compile": False},
            "devices": {"type": "cpu"},
            "parallelism": {"stages": 1, "replicas": 1, "context": 1, "tensor": 1}
            | {"recompute": False, "sharded": False}
            | pins,
        }
    )
    graph = graphs[tokens] = graphs.get(tokens) or trace(job(tokens), spec)
    return Assignment(name="context", spec=spec, plan=placement.plan(graph, local.this_machine(spec), spec))


def _ours(assignment: Assignment, address: str, rank: int, store: dist.Store) -> None:
    """Takes turns or, if the job has only two steps, writes the second one's peak to a file."""
    spec, live = assignment.spec, _LiveBytes()
    measures = spec.training.steps == 2

    def after_step(progress: Any) -> None:
        if measures and progress.step == 1:
            stack.enter_context(live)

    task: Any = SimpleNamespace(assignment=assignment, rank=rank)
    training = job(spec.params["tokens"], "" if measures else address)
    callbacks = TrainerCallbacks(after_step, lambda _: None, lambda: None, lambda: False)
    with ExitStack() as stack:
        Trainer(assignment, training, *join_gang(task, store, torch.device("cpu")), callbacks).run()
    Path(f"{address}.{rank}.peak").write_text(str(live.peak))


def _attend_by_heads(*heads: torch.Tensor) -> torch.Tensor:
    def traded(tensor: torch.Tensor, cut: int, join: int) -> torch.Tensor:
        sent = torch.stack(tensor.chunk(RANKS, cut))
        received = collectives.all_to_all_single_autograd(sent, None, None, dist.group.WORLD)
        return torch.cat(received.unbind(), join)

    return traded(
        F.scaled_dot_product_attention(*(traded(each, 1, 2) for each in heads), is_causal=True), 2, 1
    )


def _by_hand(layout: str, address: str, rank: int, store: dist.Store) -> None:
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    model: Any = Decoder()
    mesh, between = init_device_mesh("cpu", (RANKS,)), Shard(1) if layout == "sequence" else Replicate()
    for layer in model.layers:
        if layout == "all-to-all":
            layer.attention.attend = _attend_by_heads
            continue
        plan = {
            "attention": styles.PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate()),
            **{f"attention.{name}": styles.ColwiseParallel() for name in ("query", "key", "value")},
            "up": styles.ColwiseParallel(input_layouts=between),
            **{name: styles.RowwiseParallel(output_layouts=between) for name in ("attention.out", "down")},
        }
        styles.parallelize_module(layer, mesh, plan)
    divided = [weight for weight in model.parameters() if isinstance(weight, DTensor)]
    whole = [weight for weight in model.parameters() if not isinstance(weight, DTensor)]
    groups = [{"params": weights} for weights in (divided, whole) if weights]
    optimizer = take_turns(torch.optim.AdamW(groups, lr=1e-4, fused=True), address)
    if layout == "all-to-all":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    keep_freed_memory()
    for batch in cycle(DataLoader(_dataset(SPEED_TOKENS))):  # type: ignore[arg-type]
        own = batch if layout == "tensor" else [tensor.chunk(RANKS, 1)[rank] for tensor in batch]
        (model(*own) / (RANKS if layout == "sequence" else 1)).backward()
        for work in [dist.all_reduce(w.grad, async_op=True) for w in whole if layout == "sequence"]:
            work.wait()
        optimizer.step()
        optimizer.zero_grad()


def _rank(run: Callable[..., None], address: str, rank: int, ranks: int) -> None:
    share = core_shares(max(ranks, RANKS), None)[rank]
    if share.cores:
        os.sched_setaffinity(0, share.cores)
    torch.set_num_threads(share.threads)
    warnings.simplefilter("ignore")
    try:
        run(address, rank, dist.FileStore(f"{address}.store", ranks))
    except (EOFError, UserError) as error:
        if not isinstance(error.__cause__ or error, EOFError):  # Else the referee has gone.
            raise


def _start(run: Callable[..., None], address: str, ranks: int) -> list[Any]:
    context = multiprocessing.get_context("forkserver")
    processes = [
        context.Process(target=_rank, args=(run, address, rank, ranks), daemon=True) for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    return processes


def _print_memory(folder: str, graphs: dict[int, Any]) -> None:
    print(f"| {MEMORY_TOKENS} tokens | A step's peak on a rank, MiB | Less by |\n|---|---|---|")
    alone = None
    for name in ("one rank", "all-to-all", "ring"):
        pins = LAYOUTS[name] | {"context": MEMORY_RANKS} if alone else {}
        ranks, run = pins.get("context", 1), partial(_ours, _assignment(MEMORY_TOKENS, 2, pins, graphs))
        for process in _start(run, f"{folder}/memory {name}", ranks):
            process.join()
        peak = max(int(Path(f"{folder}/memory {name}.{rank}.peak").read_text()) for rank in range(ranks))
        alone = alone or peak
        print(
            f"| {name}{f' on {ranks}' * (ranks > 1)} | {peak / 2**20:.0f} | {alone / peak:.2f}x |", flush=True
        )


def _print_speeds(folder: str, graphs: dict[int, Any], rounds: int) -> None:
    def started(run: Callable[..., None], address: str) -> Callable[[], Any]:
        processes = _start(run, address, RANKS)
        return lambda: [process.kill() for process in processes]

    print("\n| Layout on 2 ranks | Ours, s | By hand, s | Our speed: median (quartiles) |\n|---|---|---|---|")
    for name, pins in LAYOUTS.items():
        ours = partial(_ours, _assignment(SPEED_TOKENS, 10**6, pins, graphs))
        with ExitStack() as stack:
            pair = []
            for index, run in enumerate((ours, partial(_by_hand, "all-to-all" if name == "ring" else name))):
                address = f"{folder}/{name} {index}"
                pair.append(Contender(address, partial(started, run, address)))
                stack.callback(pair[-1].end)
            orders = [1 if number % 2 else -1 for number in range(rounds + 1)]
            seconds = [[contender.turn() for contender in pair[::order]][::order] for order in orders][1:]
        low, middle, high = quantiles(theirs / own for own, theirs in seconds)
        medians = " | ".join(f"{median(column):.3f}" for column in zip(*seconds, strict=True))
        print(f"| {name} | {medians} | {middle:.2f}x ({low:.2f}-{high:.2f}) |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--only", choices=["memory", "speed"])
    options, graphs = parser.parse_args(), dict[int, Any]()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_CPP_LOG_LEVEL="ERROR")
    multiprocessing.set_forkserver_preload(
        ["torch._dynamo", Trainer.__module__, join_gang.__module__, "autostage.placement"]
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if options.only != "speed":
            _print_memory(folder, graphs)
        if options.only != "memory":
            _print_speeds(folder, graphs, max(2, options.rounds))


if __name__ == "__main__":
    main()
