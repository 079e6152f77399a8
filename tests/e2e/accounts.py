"""Calls the API server with the operator's own client, as the administrator or as a ServiceAccount."""

import asyncio
import json
from pathlib import Path

from autostage.operator.kube.client import connect
from tests.cluster import Cluster


def kubeconfig_of(cluster: Cluster, account: str, folder: Path) -> Path:
    config = json.loads(cluster.kubectl("config", "view", "--minify", "--flatten", "--output=json"))
    config["users"][0]["user"] = {"token": cluster.kubectl("create", "token", account).strip()}
    (path := folder / f"{account}.json").write_text(json.dumps(config))
    return path


def call(kubeconfig, action):
    """`action` gets a client."""

    async def run():
        async with connect(Path(kubeconfig)) as client:
            return await action(client)

    return asyncio.run(run())
