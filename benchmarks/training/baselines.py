"""Two-rank training written by hand, the way each library's documentation shows it.

All get the fused AdamW and the allocator settings that Autostage uses, so that only the split is compared.
"""

import multiprocessing
import os
import socket
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.data import DataLoader

from autostage.runtime.host.allocator import keep_freed_memory
from autostage.runtime.host.cores import core_shares
from benchmarks.training.models import CASES, Case, optimizer
from benchmarks.training.turns import RANKS

Step = Callable[[], object]


class Context(NamedTuple):
    """What a baseline gets in each rank: the model, the data and the optimizer factory."""

    case: Case
    batches: Callable[[int], Iterator[Any]]
    """An endless stream of batches of the given size."""
    optimizer: Callable[[Any], torch.optim.Optimizer]


Baseline = Callable[[Context, int], Step]


def _data_parallel(model: nn.Module, run: Context, parts: int) -> Step:
    update, batches = run.optimizer(model.parameters()), run.batches(run.case.batch_size // parts)

    def step() -> None:
        inputs, targets = next(batches)
        run.case.loss(model(inputs), targets).backward()
        update.step()
        update.zero_grad()

    return step


def independent(run: Context, parts: int) -> Step:
    """No communication at all. With `parts` 2, each process takes half of the batch, as under DDP."""
    return _data_parallel(nn.Sequential(*run.case.layers()), run, parts)


def ddp(run: Context, _: int) -> Step:
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*run.case.layers()), gradient_as_bucket_view=True
    )
    return _data_parallel(model, run, RANKS)


class _WithLoss(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.model, self.loss = nn.Sequential(*case.layers()), case.loss

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self.loss(self.model(inputs), targets)


def compiled_ddp(run: Context, _: int) -> Step:
    """The loss is compiled too, as it is in Autostage."""
    model = nn.parallel.DistributedDataParallel(_WithLoss(run.case), gradient_as_bucket_view=True)
    update, batches = run.optimizer(model.parameters()), run.batches(run.case.batch_size // RANKS)
    loss = torch.compile(model)

    def step() -> None:
        loss(*next(batches)).backward()
        update.step()
        update.zero_grad()

    return step


def fsdp(run: Context, _: int) -> Step:
    model, mesh = nn.Sequential(*run.case.layers()), init_device_mesh("cpu", (RANKS,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return _data_parallel(model, run, RANKS)


class _Half(nn.Sequential):
    def forward(self, *inputs: torch.Tensor) -> Any:
        return super().forward(inputs[0] if len(inputs) == 1 else inputs)


def pipelining(run: Context, microbatches: int) -> Step:
    layers, rank = run.case.layers(), dist.get_rank()
    middle = (len(layers) + 1) // 2
    half = _Half(*(layers[middle:] if rank else layers[:middle]))
    # Inferred shapes would keep the strides of the U-Net's gradients, which gloo cannot receive into.
    inputs = next(run.batches(run.case.batch_size // microbatches))[0]
    border = _Half(*layers[:middle])(inputs)
    ends = (border, nn.Sequential(*layers[middle:])(border)) if rank else (inputs, border)
    stage = PipelineStage(half, rank, RANKS, torch.device("cpu"), *ends)
    schedule = Schedule1F1B(stage, microbatches, run.case.loss)
    update, stream = run.optimizer(half.parameters()), run.batches(run.case.batch_size)

    def step() -> None:
        inputs, targets = next(stream)
        schedule.step(*([] if rank else [inputs]), target=targets if rank else None, return_outputs=False)
        update.step()
        update.zero_grad()

    return step


def deepspeed(run: Context, microbatches: int) -> Step:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed as library

    library.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled on the spot.
    library.init_distributed("gloo")
    model = library.PipelineModule(
        run.case.layers(), RANKS, loss_fn=run.case.loss, partition_method="uniform"
    )
    size = run.case.batch_size // microbatches
    settings = {
        "train_batch_size": run.case.batch_size,
        "train_micro_batch_size_per_gpu": size,
        "steps_per_print": 10**6,
    }
    engine, *_ = library.initialize(model=model, optimizer=run.optimizer(model.parameters()), config=settings)
    stream = run.batches(size)
    return lambda: engine.train_batch(stream)


# Each with the settings that are tried; the fastest counts.
BASELINES: dict[str, tuple[Baseline, tuple[int, ...]]] = {
    "ddp": (ddp, (0,)),
    "fsdp": (fsdp, (0,)),
    "pipelining": (pipelining, (4, 8, 16)),
    "deepspeed": (deepspeed, (4, 8, 16)),
    "independent": (independent, (1, 2)),
}


def _rank(rank: int, port: int, model: str, baseline: str | Baseline, setting: int, referee: str) -> None:
    share = core_shares(RANKS, None)[rank]
    if share.cores:
        os.sched_setaffinity(0, share.cores)
    torch.set_num_threads(share.threads)
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None  # loopback only
    store = dist.TCPStore("127.0.0.1", port, RANKS, rank == 0, master_listen_fd=listener)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    case = CASES[model]
    dataset = case.dataset()
    torch.manual_seed(0)
    updates = setting if baseline == "independent" else 1
    context = Context(
        case,
        lambda size: cycle(DataLoader(dataset, size)),
        lambda p: optimizer(p, referee, updates, fused=True),
    )
    if baseline == "compiled ddp":
        # torch's caches, those of its headers included, are cold in a new folder and last as long as it.
        tempfile.tempdir = folder = str(Path(referee).parent)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"
        step = compiled_ddp(context, setting)
    else:
        step = (BASELINES[baseline][0] if isinstance(baseline, str) else baseline)(context, setting)
    keep_freed_memory()
    with suppress(EOFError):  # The referee has gone.
        while True:
            step()


def start(model: str, baseline: str | Baseline, setting: int, referee: str) -> Callable[[], None]:
    """Returns what ends the ranks."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = (port, model, baseline, setting, referee)
    context = multiprocessing.get_context("forkserver")
    ranks = [context.Process(target=_rank, args=(rank, *arguments), daemon=True) for rank in range(RANKS)]
    for process in ranks:
        process.start()

    def end() -> None:
        for process in ranks:
            process.kill()

    return end
