"""One rank's two steps and its checkpoint's copy to the host, in a process of its own."""

import logging
import os
import warnings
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


def run_rank(case: Case, plan: Plan, stage: int) -> Rank:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    short = _shortened(plan) if case.shorten else plan
    assignment, scale = _two_steps(case.assignment, short), plan.microbatches / short.microbatches
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    torch.cuda.set_device(0)
    kernels, peers = Kernels(), AbsentPeers()

    def after_step(progress) -> None:
        if progress.step == 1:
            kernels.flops = 0
            peers.sent_bytes.clear()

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
    sent_bytes = dict(peers.sent_bytes)
    trainer._state.to_save(omitted=())

    def is_for_each_microbatch(collective: str, group: str) -> bool:
        if group == parallel.replica_group.group_name:
            return plan.sharded and plan.runs_module and collective != "all_reduce"
        return collective == "send" or group == parallel.tensor_group.group_name

    sent = sum(size * scale ** is_for_each_microbatch(*key) for key, size in sent_bytes.items())
    return Rank(
        stage=stage,
        peak_bytes=torch.cuda.max_memory_allocated(),
        host_bytes=kernels.host.peak_bytes,
        sent_bytes=round(sent),
        flops=round(kernels.flops * scale),
    )


def _shortened(plan: Plan) -> Plan:
    """The plan without its later micro-batches. An order that has no steady state keeps them all."""
    passes, stages = passes_of(plan), len(plan.stages)
    filling = next(index for index, one in enumerate(passes[0]) if one.kind != "F")
    count = filling + (_STEADY_MICROBATCHES if stages > 1 else 1)
    if plan.schedule == "interleaved":  # It works in rounds.
        count += -count % stages
    if plan.branched or count >= plan.microbatches:
        return plan
    kept = [
        stage.model_copy(update={"actions": [str(one) for one in own if one.microbatch < count]})
        for stage, own in zip(plan.stages, passes, strict=True)
    ]
    return plan.model_copy(update={"microbatches": count, "stages": kept})


def _two_steps(assignment: Assignment, plan: Plan) -> Assignment:
    spec = assignment.spec
    training = spec.training.model_copy(update={"steps": 2, "global_batch_size": sum(plan.pass_sizes)})
    return assignment.model_copy(
        update={"plan": plan, "spec": spec.model_copy(update={"training": training})}
    )
