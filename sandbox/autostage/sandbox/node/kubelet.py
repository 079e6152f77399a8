"""Watches nodes, pods and Services, and keeps a task for each node and each pod bound to one."""

import asyncio
import logging
from pathlib import Path

from autostage.sandbox.client import Informer, Object, SandboxClient
from autostage.sandbox.folders import remove_tree
from autostage.sandbox.layout import Sandbox
from autostage.sandbox.network import LoopbackNetwork
from autostage.sandbox.node.bubblewrap.image import HostImage
from autostage.sandbox.node.heartbeat import NodeHeartbeat
from autostage.sandbox.node.modes import Mode, is_held, mode_of
from autostage.sandbox.node.pods.container import ContainerWorker
from autostage.sandbox.node.pods.context import PodContext, SharedRuntime
from autostage.sandbox.node.pods.hosts import PodEndpoint, hosts_text, service_records
from autostage.sandbox.node.pods.sources import PodSources
from autostage.sandbox.node.pods.worker import FINISHED, PodWorker
from autostage.sandbox.node.server import kubelet_server

logger = logging.getLogger(__name__)


class SandboxKubelet:
    """The kubelet of all of the sandbox's nodes at once."""

    def __init__(
        self, client: SandboxClient, sandbox: Sandbox, network: LoopbackNetwork, bwrap: Path
    ) -> None:
        self._client = client
        self._sandbox = sandbox
        self._network = network
        image = HostImage.build(sandbox.state / "image")
        self._runtime = SharedRuntime(bwrap, image, network.api_port, self._publish_names)
        self._machine_hosts = Path("/etc/hosts").read_text() if Path("/etc/hosts").exists() else ""
        self._tasks = asyncio.TaskGroup()
        self._all_pods = Informer(client, "pods", self._pod_changed)
        self._services = Informer(client, "services", lambda *_: self._publish_names())
        self._nodes: dict[str, tuple[NodeHeartbeat, asyncio.Task[None]]] = {}
        self._pods: dict[str, tuple[PodWorker, asyncio.Task[None]]] = {}
        self._pod_ips: set[str] = set()

    async def run(self) -> None:
        async with (
            kubelet_server(self._network, self._sandbox.state / "pki", self._find_container),
            self._tasks,
        ):
            for informer in (
                Informer(self._client, "nodes", self._node_changed),
                self._services,
                self._all_pods,
            ):
                self._tasks.create_task(informer.run())

    def _node_changed(self, node: Object, gone: bool) -> None:
        name = node["metadata"]["name"]
        if gone or mode_of(node) is Mode.DEAD:
            if name in self._nodes:
                self._nodes.pop(name)[1].cancel()
                for pod, task in self._pods.values():
                    if pod.object["spec"]["nodeName"] == name:
                        task.cancel()
        elif name in self._nodes:
            self._nodes[name][0].update(node)
        else:
            heartbeat = NodeHeartbeat(self._client, node, self._network.node_ip)
            self._nodes[name] = heartbeat, self._tasks.create_task(heartbeat.run())
            for item in self._all_pods.objects.values():
                if item["spec"].get("nodeName") == name:
                    self._pod_changed(item, gone=False)

    def _pod_changed(self, item: Object, gone: bool) -> None:
        uid = item["metadata"]["uid"]
        if uid not in self._pods:
            if gone or item["spec"].get("nodeName") not in self._nodes:
                return
            node = self._nodes[item["spec"]["nodeName"]][0].node
            ip = item["status"].get("podIP") or self._network.next_pod_ip(self._pod_ips)
            self._pod_ips.add(ip)
            sources = PodSources(self._client, item, node, ip, self._network.node_ip)
            pod = PodWorker(
                PodContext(self._runtime, sources, self._sandbox.state / "pods" / uid, is_held(item, node))
            )
            self._pods[uid] = pod, self._tasks.create_task(self._run_pod(pod))
            self._pods[uid][1].add_done_callback(lambda _: self._forget(pod))
        self._pods[uid][0].update(item, gone)

    async def _run_pod(self, pod: PodWorker) -> None:
        metadata = pod.object["metadata"]
        try:
            if pod.object["status"].get("startTime") and pod.object["status"]["phase"] not in FINISHED:
                await pod.abandon("NodeShutdown", "the pod's node went down while it ran")
            await pod.run()
        except Exception as error:
            # One odd pod must not take the cluster down, nor be left for ever Pending or Terminating.
            logger.exception("pod %s/%s", metadata["namespace"], metadata["name"])
            await pod.abandon("SandboxError", f"{error!r}; see {self._sandbox.logs / 'supervisor.log'}")
            await pod.run()

    def _forget(self, pod: PodWorker) -> None:
        del self._pods[pod.object["metadata"]["uid"]]
        self._pod_ips.discard(pod.context.sources.pod_ip)
        remove_tree(pod.context.folder)
        if not pod.context.held:
            self._publish_names()

    def _publish_names(self) -> None:
        """Rewrites each running pod's /etc/hosts, which takes the place of cluster DNS."""
        live = [pod for pod, _ in self._pods.values() if not pod.context.held and not pod.finished]
        endpoints = [PodEndpoint(pod.object, pod.context.sources.pod_ip, pod.ready) for pod in live]
        records = list(service_records(self._services.objects.values(), endpoints))
        for pod in live:
            if pod.context.folder.exists():
                text = hosts_text(pod.object, pod.context.sources.pod_ip, records, self._machine_hosts)
                pod.context.write_hosts(text)

    def _find_container(self, namespace: str, name: str, container_name: str) -> ContainerWorker:
        # Newest first, because a pod that was force-deleted may still be stopping under the same name.
        for pod, _ in reversed(self._pods.values()):
            if (pod.object["metadata"]["namespace"], pod.object["metadata"]["name"]) == (namespace, name):
                return next(c for c in pod.containers if c.spec["name"] == container_name)
        raise LookupError(f'pod "{name}" is not running on this node')
