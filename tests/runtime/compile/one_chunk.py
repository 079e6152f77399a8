"""A whole model as one chunk in the test's own process, which is much quicker than a rank."""

from types import SimpleNamespace

import torch

from autostage.api.documents.plan import Chunk
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.export.exporter import LossExporter
from autostage.runtime.model.deferred_init import build_materialized, state_tensors
from autostage.runtime.parallel.data_parallel.traced_loss import TracedLoss
from autostage.runtime.tracer.trace import training_layout
from tests.runtime import harness


def check_gradients(entrypoint, params, speedup, device="cpu", recompute=False, together=1, tolerance=1e-4):
    """Three backward passes add up, each of `together` forward passes. Buffers must match too."""
    assignment = harness.job(entrypoint, params)
    training, device = harness.training_of(assignment), torch.device(device)
    model, plain = (build_materialized(training.model, 0) for _ in range(2))
    layout = training_layout(training, assignment.spec)
    dataflow = Dataflow(LossExporter(training, model, layout, "fp32").trace())
    model.to(device)
    plan = SimpleNamespace(
        stages=[SimpleNamespace(recompute=recompute)],
        chunks=[Chunk(stage=0, start=0, stop=len(dataflow.program.ops))],
        microbatches=1,
        streams=False,
    )
    parallel = SimpleNamespace(device=device, plan=plan)
    setup = SimpleNamespace(spec=assignment.spec, layout=layout, parallel=parallel, speedups=speedup)
    loss = TracedLoss(setup, dataflow, model, state_tensors(model))
    parts = [training.dataset[start : start + 4] for start in range(0, 12 * together, 4)]
    loss.warm_up(layout.samples.collate(parts[0]))
    for first in range(0, len(parts), together):
        group = parts[first : first + together]
        actual = [loss(layout.samples.collate(part), None) for part in group]
        for own, part in zip(actual, group, strict=True):
            expected = harness.plain_loss(training, plain, part)
            torch.testing.assert_close(own.cpu(), expected, rtol=tolerance, atol=0)
            own.backward()
            expected.backward()
    assert [p.grad is None for p in model.parameters()] == [p.grad is None for p in plain.parameters()]
    for collect in (_gradients, lambda net: [torch.ones(1), *net.buffers()]):
        ours, theirs = (torch.cat([t.flatten().cpu() for t in collect(net)]) for net in (model, plain))
        assert (ours - theirs).norm() < tolerance * theirs.norm()


def _gradients(model):
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
