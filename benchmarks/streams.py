"""Forward and backward passes of an Inception net on one GPU: as a module, on streams, and as CUDA graphs."""

import argparse
import sys
import time
from collections.abc import Callable
from statistics import median

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

from autostage.api.resources.job import JobSpec
from autostage.runtime import Training
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.export.exporter import LossExporter
from autostage.runtime.compile.streams.replay import CudaGraphReplay
from autostage.runtime.compile.streams.runner import MultiStreamSequence, tasks_of
from autostage.runtime.compile.subgraphs import Speedup, Subgraph, SubgraphSequence
from autostage.runtime.model.deferred_init import state_tensors
from autostage.runtime.model.masked_means import CountGuard
from autostage.runtime.parallel.chunks.chunk import ChunkModule, MicroBatchSizes
from autostage.runtime.parallel.chunks.label_counts import LabelCounter
from autostage.runtime.parallel.chunks.wiring import ChunkWiring
from autostage.runtime.tracer.trace import training_layout

CLASSES, PASSES_PER_TURN = 100, 10


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())


class Inception(nn.Module):
    """A block of four parallel branches, as in GoogLeNet."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        part = outputs // 8
        self.branches = nn.ModuleList(
            [
                convolution(inputs, 2 * part, 1),
                nn.Sequential(convolution(inputs, 3 * part, 1), convolution(3 * part, 4 * part, 3)),
                nn.Sequential(convolution(inputs, part // 2, 1), convolution(part // 2, part, 5)),
                nn.Sequential(nn.MaxPool2d(3, 1, 1), convolution(inputs, part, 1)),
            ]
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)


def network() -> nn.Sequential:
    layers, width = [convolution(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), convolution(64, 192, 3)], 192
    for widths in ((256, 480), (512, 512, 512, 528, 832), (832, 1024)):
        layers += [nn.MaxPool2d(3, 2, 1), *map(Inception, (width, *widths), widths)]
        width = widths[-1]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


def ways(size: int) -> dict[str, Speedup]:
    def failed(note: str) -> None:
        sys.exit(note)

    return {
        "streams": lambda body: MultiStreamSequence(body, tasks_of(body, size)),
        "CUDA graphs": lambda body: CudaGraphReplay(
            body, SubgraphSequence(body.graph, [Subgraph(body.calls)]), failed
        ),
        "streams and CUDA graphs": lambda body: CudaGraphReplay(
            body, MultiStreamSequence(body, tasks_of(body, size)), failed
        ),
    }


def losses(model: nn.Module, size: int, pixels: int, device: torch.device) -> dict[str, Callable[[], Tensor]]:
    samples = [(torch.randn(3, pixels, pixels), torch.randint(CLASSES, ())) for _ in range(max(size, 2))]
    training = Training(network, samples, torch.optim.SGD, lambda net, b: F.cross_entropy(net(b[0]), b[1]))
    spec = JobSpec.model_validate({"entrypoint": "a:b", "training": {"steps": 1, "globalBatchSize": size}})
    layout = training_layout(training, spec)
    program = LossExporter(training, model, layout, "fp32").trace()
    dataflow, batch = Dataflow(program), layout.samples.collate(samples[:size])
    shape = MicroBatchSizes(program.sizes.values_of(batch, set()))
    scales = (
        CountGuard().reciprocal(LabelCounter(dataflow, model)(batch, shape.values)).to(device, torch.float32)
    )
    batch, wiring = batch.to(device), ChunkWiring(dataflow, [0, len(program.ops)], branched=False)
    model.to(device)

    def through(speedup: Speedup) -> Callable[[], Tensor]:
        chunk = ChunkModule(wiring, 0, device, "fp32", speedup=speedup)
        chunk.bind(state_tensors(model))
        chunk.warm_up((*batch.tensors, scales), shape)
        return lambda: chunk(*batch.tensors, scales, shape=shape)[0]

    traced = {name: through(speedup) for name, speedup in ways(size).items()}
    return {"the module": lambda: training.compute_loss(model, batch.rebuild()), **traced}


def gradient(model: nn.Module, loss: Callable[[], Tensor]) -> Tensor:
    model.zero_grad()
    loss().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def turn(model: nn.Module, loss: Callable[[], Tensor]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(PASSES_PER_TURN):
        model.zero_grad()
        loss().backward()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / PASSES_PER_TURN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[2, 8, 32, 128])
    parser.add_argument("--pixels", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU and a CUDA build of torch.")
    columns = ("Batch", "Way", "ms a pass", "Speed-up", "Gradient error")
    table = Table(*columns, title=f"Inception on {torch.cuda.get_device_name()} (measured)")
    for size in arguments.batch_sizes:
        model = network()
        contenders = losses(model, size, arguments.pixels, torch.device("cuda"))
        gradients = {name: gradient(model, loss) for name, loss in contenders.items()}
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for number in range(arguments.rounds):
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                seconds[name].append(turn(model, contenders[name]))
        plain, plain_seconds = gradients["the module"], median(seconds["the module"])
        for name, own in seconds.items():
            error = (gradients[name] - plain).norm() / plain.norm()
            figures = f"{1e3 * median(own):.2f}", f"{plain_seconds / median(own):.2f}", f"{error:.1e}"
            table.add_row(str(size), name, *figures)
    Console().print(table)


if __name__ == "__main__":
    main()
