"""One rank's two steps and its checkpoint's copy to the host, in a process of its own."""

import logging
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import torch
import torch.distributed as dist

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.plan import Plan
from autostage.api.schedule.transfer_order import passes_of
from autostage.runtime.entrypoint import load_training
from autostage.runtime.loader.dispatcher import BatchDispatcher
from autostage.runtime.metrics.meter import StepMeter
from autostage.runtime.trainer.loop import Trainer, TrainerCallbacks
from autostage.runtime.worker.rendezvous import join_gang
from tests.stand_in.rehearsal import Case, Rank
from tests.stand_in.rehearsal.kernels import Kernels
from tests.stand_in.rehearsal.peers import AbsentPeers

_STEADY_MICROBATCHES = 3
"""After the pipeline has filled."""


def in_child(function, *arguments):
    """A process that has started CUDA or a backward pass cannot fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(function, *arguments).result()


def run_rank(case: Case, plan: Plan, stage: int) -> Rank:
    """Some bytes are sent once in a step. A still shorter run tells them from those of each micro-batch."""
    short = _shortened(plan) if case.shorten else plan
    rank, first_step_bytes = in_child(_run, case.assignment, short, stage, 2)
    flops, sent_bytes = round(rank.flops * plan.microbatches / short.microbatches), rank.sent_bytes
    if short is not plan and sent_bytes:
        shortest = _with_microbatches(plan, len(plan.stages) if plan.schedule == "interleaved" else 1)
        added_bytes = first_step_bytes - in_child(_run, case.assignment, shortest, stage, 1)[1]
        microbatch_bytes = added_bytes / (short.microbatches - shortest.microbatches)
        sent_bytes += round(microbatch_bytes * (plan.microbatches - short.microbatches))
    return rank.model_copy(update={"flops": flops, "sent_bytes": sent_bytes})


def _run(job: Assignment, plan: Plan, stage: int, steps: int) -> tuple[Rank, int]:
    """Also returns the bytes sent up to the end of the first step."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    assignment, first_step_bytes = _with_steps(job, plan, steps), 0
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    torch.cuda.set_device(0)
    kernels, peers = Kernels(), AbsentPeers()

    def after_step(progress) -> None:
        nonlocal first_step_bytes
        if progress.step == 1:
            first_step_bytes, peers.sent_bytes, kernels.flops = peers.sent_bytes, 0, 0

    training = load_training(assignment)
    task = SimpleNamespace(assignment=assignment, rank=plan.dims.rank(stage))
    parallel, grad_sync = join_gang(task, dist.HashStore(), torch.device("cuda", 0))
    StepMeter.add = lambda *_: None  # It needs the other stages' times.
    BatchDispatcher.if_needed = lambda *_: None  # It needs the first stage's samples.
    trainer = Trainer(
        assignment,
        training,
        parallel,
        grad_sync,
        TrainerCallbacks(after_step, lambda _: None, lambda: None, lambda: False),
    )
    trainer.run()
    second_step_bytes = peers.sent_bytes
    trainer._state.to_save(omitted=())
    rank = Rank(
        stage=stage,
        peak_bytes=torch.cuda.max_memory_allocated(),
        host_bytes=kernels.host.peak_bytes,
        sent_bytes=second_step_bytes,
        flops=kernels.flops,
    )
    return rank, first_step_bytes


def _shortened(plan: Plan) -> Plan:
    """The plan without its later micro-batches. An order that has no steady state keeps them all."""
    passes, stages = passes_of(plan), len(plan.stages)
    filling = next(index for index, one in enumerate(passes[0]) if one.kind != "F")
    count = filling + (_STEADY_MICROBATCHES if stages > 1 else 1)
    if plan.schedule == "interleaved":  # It works in rounds.
        count += -count % stages
    return plan if plan.branched or count >= plan.microbatches else _with_microbatches(plan, count)


def _with_microbatches(plan: Plan, count: int) -> Plan:
    kept = [
        stage.model_copy(update={"actions": [str(one) for one in own if one.microbatch < count]})
        for stage, own in zip(plan.stages, passes_of(plan), strict=True)
    ]
    return plan.model_copy(update={"microbatches": count, "stages": kept})


def _with_steps(assignment: Assignment, plan: Plan, steps: int) -> Assignment:
    spec = assignment.spec
    training = spec.training.model_copy(update={"steps": steps, "global_batch_size": sum(plan.pass_sizes)})
    return assignment.model_copy(
        update={"plan": plan, "spec": spec.model_copy(update={"training": training})}
    )
