"""The baseline: one kopf handler that makes each job's objects in a row, and decides nothing."""

import asyncio
from typing import Any

import kopf

from autostage import placement
from autostage.api.documents.plan import Plan
from autostage.api.resources.job import API_VERSION, PLURAL
from autostage.operator.core.job import Job
from autostage.operator.core.objects import key_of
from autostage.operator.core.settings import Settings
from autostage.operator.kube.client import JOBS, PODS, connect
from autostage.operator.nodes.inventory import topology_for
from autostage.operator.planning.shortlist import renamed
from autostage.operator.specs.assignments import attempt_assignment, trace_assignment
from autostage.operator.specs.children import report_channel, service
from autostage.operator.specs.isolation import network_policy
from autostage.operator.specs.pods import stage_pods
from autostage.operator.specs.trace_pod import trace_pod
from benchmarks.operator import load

_JOBS_ON_A_NODE = 5
_SETTINGS = Settings(runtime_image="runtime")


def _plan(number: int) -> Plan:
    spec, node = Job(load.job(number)).spec, load.node(0)
    node["status"] = {"allocatable": node["status"]["capacity"]}
    return placement.plan(load.graph(number), topology_for(spec, [node], []), spec)


async def _serve() -> None:
    plans, settings = {load.gpus_of(number): _plan(number) for number in (0, 1)}, kopf.OperatorSettings()
    settings.scanning.disabled, settings.posting.enabled = True, False
    async with connect() as client:

        async def handle(event: Any, **_: Any) -> None:
            if event["type"] not in (None, "ADDED"):
                return
            job = Job(event["object"])
            number = load.number_of(job.name)
            plan = renamed(plans[load.gpus_of(number)], {"gpu-0": f"gpu-{number // _JOBS_ON_A_NODE}"})
            tracer = trace_pod(job, _SETTINGS)
            for item in (
                *report_channel(job),
                trace_assignment(job),
                tracer,
                service(job),
                network_policy(job, []),
            ):
                await client.create(item)
            for item in (attempt_assignment(job, 1, plan), *stage_pods(job, "runtime", 1, plan)):
                await client.create(item)
            await client.request(
                "PUT", f"{JOBS.path(*job.key)}/status", job.raw | {"status": {"phase": "Starting"}}
            )
            await client.request("DELETE", PODS.path(*key_of(tracer)))

        kopf.on.login()(kopf.login_via_client)
        kopf.on.event(API_VERSION, PLURAL)(handle)
        print("ready", flush=True)
        await kopf.operator(settings=settings, clusterwide=True, standalone=True)


if __name__ == "__main__":
    asyncio.run(_serve())
