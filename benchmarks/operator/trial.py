"""One contender on one fresh sandbox."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from autostage.api.bundled import bundled
from autostage.api.documents.reports import GRAPH_KEY
from autostage.api.resources.job import JOB_LABEL, STAGE_LABEL
from autostage.operator.core.job import Job
from autostage.operator.core.objects import Object, key_of
from autostage.operator.kube.client import CONFIG_MAPS, JOBS, NODES, PODS, Client, Kind, connect
from autostage.sandbox.layout import Sandbox
from autostage.sandbox.lifecycle import running
from benchmarks.operator import load

_IDLE_SECONDS, _HANDOVERS, _AT_ONCE, _PATIENCE_SECONDS = 20, 10, 8, 900
_HEARTBEATS = {"leases", "tokenreviews", "subjectaccessreviews"}


@dataclass
class Result:
    jobs_per_second: float
    peak_megabytes: float
    idle_writes: int = 0
    idle_core_share: float = 0
    handover_seconds: list[float] = field(default_factory=list)


class Trial:
    def __init__(self, sandbox: Sandbox, client: Client, process: psutil.Process) -> None:
        self._sandbox, self._client, self._process = sandbox, client, process
        self._pods: defaultdict[int, list[Object]] = defaultdict(list)
        self._whole_at: list[float] = []
        """When each job had all of its stage pods."""

    async def run(self, jobs: int, nodes: int, is_operator: bool) -> Result:
        await self._create(NODES, map(load.node, range(nodes)))
        await self._create(
            Kind("v1", "Namespace"), ({"metadata": {"name": name}} for name in load.NAMESPACES)
        )
        await self._rest()
        async with self._watching_pods():
            began = time.monotonic()
            await self._create(JOBS, map(load.job, range(jobs)))
            await _until(lambda: len(self._whole_at) == jobs)
            result = Result(jobs / (self._whole_at[-1] - began), 0)
            if is_operator:
                await self._fill(jobs, nodes * load.NODE_GPUS)
                await self._watch_idling(result)
                result.handover_seconds = [
                    await self._hand_over(number) for number in range(1, 2 * _HANDOVERS, 2)
                ]
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        result.peak_megabytes = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6
        return result

    async def _create(self, kind: Kind, items: Iterable[Object]) -> None:
        left = iter(items)

        async def work() -> None:
            for item in left:
                await self._client.request("POST", kind.path(key_of(item)[0]), item)

        await asyncio.gather(*(work() for _ in range(_AT_ONCE)))

    async def _fill(self, jobs: int, gpus: int) -> None:
        """With jobs of two GPUs, until some wait."""
        more = (gpus - sum(map(load.gpus_of, range(jobs)))) // 2 + 2 * _HANDOVERS
        numbers = count(jobs + 1 - jobs % 2, 2)
        await self._create(JOBS, (load.job(next(numbers)) for _ in range(more)))
        await self._rest()

    async def _watch_idling(self, result: Result) -> None:
        writes, seconds = await self._writes(), sum(self._process.cpu_times()[:2])
        await asyncio.sleep(_IDLE_SECONDS)
        result.idle_core_share = (sum(self._process.cpu_times()[:2]) - seconds) / _IDLE_SECONDS
        result.idle_writes = await self._writes() - writes

    async def _hand_over(self, number: int) -> float:
        """From the end of one job's last pod until a waiting job has all of its own."""
        await asyncio.sleep(1.5)
        whole, state = len(self._whole_at), {"terminated": {"exitCode": 0}}
        trainer = {
            "name": "trainer",
            "image": "",
            "imageID": "",
            "ready": False,
            "restartCount": 0,
            "state": state,
        }
        for pod in self._pods[number]:
            latest = await self._client.get(PODS, key_of(pod)) or pod
            latest["status"] |= {"phase": "Succeeded", "containerStatuses": [trainer]}
            freed = time.monotonic()
            await self._client.request("PUT", f"{PODS.path(*key_of(pod))}/status", latest)
        await _until(lambda: len(self._whole_at) > whole)
        return self._whole_at[whole] - freed

    async def _writes(self) -> int:
        """By anyone, apart from heartbeats."""
        text = await asyncio.to_thread(self._sandbox.run, "kubectl", "get", "--raw", "/metrics")
        counters = "\n".join(line for line in text.splitlines() if line.startswith("apiserver_request_total"))
        samples = (sample for family in text_string_to_metric_families(counters) for sample in family.samples)
        return sum(
            int(sample.value)
            for sample in samples
            if sample.labels["verb"] not in ("GET", "LIST", "WATCH")
            and sample.labels["resource"] not in _HEARTBEATS
            and sample.labels["subresource"] != "token"
        )

    async def _rest(self) -> None:
        """Until a few seconds pass without a write, or it is plain that none will."""
        before, deadline = -1, time.monotonic() + _PATIENCE_SECONDS / 5
        while before != (before := await self._writes()) and time.monotonic() < deadline:
            await asyncio.sleep(4)

    @asynccontextmanager
    async def _watching_pods(self) -> AsyncIterator[None]:
        async def follow(group: asyncio.TaskGroup) -> None:
            seen = set[str]()
            while True:  # The API server ends a watch that falls behind.
                async with aclosing(self._added_pods()) as pods:
                    async for pod in pods:
                        if pod["metadata"]["uid"] not in seen:
                            seen.add(pod["metadata"]["uid"])
                            self._see(pod, group)

        async with asyncio.TaskGroup() as group:
            task = group.create_task(follow(group))
            yield
            task.cancel()

    async def _added_pods(self) -> AsyncGenerator[Object, None]:
        command = ("get", "--raw", f"/api/v1/pods?watch=true&labelSelector={JOB_LABEL}")
        kubectl = await asyncio.create_subprocess_exec(
            self._sandbox.bin / "kubectl", *command, stdout=subprocess.PIPE, env=self._sandbox.environment()
        )
        assert kubectl.stdout
        try:
            async for line in kubectl.stdout:
                if line.startswith(b'{"type":"ADDED"') and line.endswith(b"\n"):
                    yield json.loads(line)["object"]
        finally:
            if not kubectl.stdout.at_eof():
                with suppress(ProcessLookupError):
                    kubectl.kill()
            await kubectl.communicate()

    def _see(self, pod: Object, group: asyncio.TaskGroup) -> None:
        labels = pod["metadata"]["labels"]
        number = load.number_of(labels[JOB_LABEL])
        if STAGE_LABEL not in labels:
            group.create_task(self._report_graph(pod, number))
            return
        self._pods[number].append(pod)
        if len(self._pods[number]) == load.gpus_of(number):
            self._whole_at.append(time.monotonic())

    async def _report_graph(self, pod: Object, number: int) -> None:
        """As the trace pod would."""
        (owner,) = pod["metadata"]["ownerReferences"]
        job = Job({"metadata": owner | {"namespace": key_of(pod)[0]}})
        body = {
            "metadata": job.child_metadata(job.report_name),
            "data": {GRAPH_KEY: load.graph(number).pack()},
        }
        await self._client.request("PUT", CONFIG_MAPS.path(job.namespace, job.report_name), body)


async def _until(holds: Callable[[], bool]) -> None:
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while not holds():
            await asyncio.sleep(0.05)


@contextmanager
def _operator(sandbox: Sandbox) -> Iterator[psutil.Process]:
    supervisor = psutil.Process(int(sandbox.pid_file.read_text().split()[0]))
    yield next(
        one
        for one in supervisor.children(recursive=True)
        if one.cmdline()[1:] == ["-m", "autostage.operator"]
    )


@contextmanager
def _bare_handler(sandbox: Sandbox) -> Iterator[psutil.Process]:
    sandbox.run("kubectl", "apply", "-f", bundled("crds"))
    sandbox.run("kubectl", "wait", "--for=condition=Established", "crd", "--all")
    command = [sys.executable, "-m", "benchmarks.operator.bare"]
    with subprocess.Popen(command, env=sandbox.environment(), stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout and process.stdout.readline()
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def measure(jobs: int, nodes: int, is_operator: bool) -> Result:
    async def run(sandbox: Sandbox, process: psutil.Process) -> Result:
        async with connect(sandbox.kubeconfig) as client:
            return await Trial(sandbox, client, process).run(jobs, nodes, is_operator)

    with (
        tempfile.TemporaryDirectory() as folder,
        running(Path(folder), chart=is_operator) as sandbox,
        (_operator if is_operator else _bare_handler)(sandbox) as process,
    ):
        return asyncio.run(run(sandbox, process))
