"""Follows every change to the stage pods, and keeps books of its own on the GPUs."""

import json
import subprocess
import threading
from collections import Counter

from autostage.api.resources.job import STAGE_LABEL
from tests.operator.fixtures import GPU


def pinned_node(pod):
    required = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return required["nodeSelectorTerms"][0]["matchFields"][-1]["values"][0]


def gpus_of(pod):
    """A pod that was deleted by force, or before it had a node, runs nothing."""
    metadata = pod["metadata"]
    if pod["status"]["phase"] in ("Succeeded", "Failed") or metadata.get("deletionGracePeriodSeconds") == 0:
        return 0
    return int(pod["spec"]["containers"][0]["resources"].get("limits", {}).get(GPU, 0))


class Auditor:
    def __init__(self, cluster, node_gpus, team_limit):
        self._cluster, self._node_gpus, self._team_limit = cluster, node_gpus, team_limit
        self._pods, self._stopping, self._watch = {}, threading.Event(), None
        self.violations, self.changes, self.most_of_a_team = [], 0, 0
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        while self._thread.is_alive():
            if self._watch:
                self._watch.kill()
            self._thread.join(0.2)

    @property
    def pods(self):
        return list(self._pods.values())

    def _follow(self):
        path = f"/api/v1/pods?labelSelector={STAGE_LABEL}"
        while not self._stopping.is_set():  # The API server is killed now and then.
            listed = self._cluster.run("kubectl", "get", "--raw", path, check=False)
            if listed.returncode:
                self._stopping.wait(0.5)
                continue
            found = json.loads(listed.stdout)
            self._pods = {pod["metadata"]["uid"]: pod for pod in found["items"]}
            self.check()
            since = f"{path}&watch=true&resourceVersion={found['metadata']['resourceVersion']}"
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "env": self._cluster.env}
            with subprocess.Popen(["kubectl", "get", "--raw", since], **pipes) as self._watch:
                for line in filter(lambda line: line.endswith(b"\n"), self._watch.stdout):
                    self.see(json.loads(line))

    def see(self, event):
        if event["type"] == "DELETED":
            self._pods.pop(event["object"]["metadata"]["uid"], None)
        elif event["type"] != "ERROR":
            self._pods[event["object"]["metadata"]["uid"]] = event["object"]
        self.check()

    def check(self):
        nodes, teams = Counter(), Counter()
        for pod in self.pods:
            nodes[pinned_node(pod)] += gpus_of(pod)
            teams[pod["metadata"]["namespace"].partition("-")[0]] += gpus_of(pod)
        self.changes += 1
        self.most_of_a_team = max([self.most_of_a_team, *teams.values()])
        for held, most in ((nodes, self._node_gpus), (teams, self._team_limit)):
            self.violations += [
                f"{name} has {gpus} of {most} GPUs" for name, gpus in held.items() if gpus > most
            ]
