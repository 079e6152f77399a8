"""`autostage probe`, which measures the links between ranks."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from autostage.api.encoding.units import format_count
from autostage.api.errors import UserError
from autostage.api.hardware.gpus import MAX_GPUS
from autostage.api.probe import ProbeResult
from autostage.api.resources.job import DeviceType
from autostage.cli.local import links
from autostage.cli.options import Context, OutputFormat
from autostage.cli.probing.table import result_lines
from autostage.cli.probing.this_machine import is_busy, probe_this_machine

_OPERATOR_NAMESPACE = "autostage-system"


class _DeviceChoice(StrEnum):
    CPU = "cpu"
    GPU = "gpu"


_TYPES: dict[_DeviceChoice | None, DeviceType] = {_DeviceChoice.CPU: "cpu", _DeviceChoice.GPU: "gpu"}


def _for_cluster(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="With --cluster", **settings)


def probe(
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Measure with pods in kubectl's cluster, not on this machine.")
    ] = False,
    devices: Annotated[
        _DeviceChoice | None, typer.Option(help="Unset, GPUs where there are any to link.")
    ] = None,
    ranks: Annotated[
        int | None,
        typer.Option(min=2, max=MAX_GPUS, help="In the fullest pod. Unset, all GPUs or a few cores."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.05, max=60, help="About how long each trial takes.")] = 1.0,
    store: Annotated[
        bool | None,
        typer.Option(help="Keep the figures for later plans. Unset, only on this machine, if idle."),
    ] = None,
    forget: Annotated[
        bool, typer.Option("--forget", help="Remove stored figures, and measure nothing.")
    ] = False,
    output: Annotated[
        OutputFormat, typer.Option("--output", "-o", help="How to print the result.")
    ] = OutputFormat.TABLE,
    node: Annotated[list[str] | None, _for_cluster(metavar="NAME", help="Use this node. Repeatable.")] = None,
    selector: Annotated[
        str | None,
        _for_cluster("--selector", "-l", metavar="KEY=VALUE", help="Only nodes with these labels."),
    ] = None,
    max_nodes: Annotated[
        int | None, _for_cluster(min=2, max=256, help="The most nodes that get pods. Usually 16.")
    ] = None,
    network: Annotated[
        str | None, _for_cluster(metavar="PROFILE", help="`none` is TCP. Unset, the profile of most nodes.")
    ] = None,
    tolerate: Annotated[
        list[str] | None, _for_cluster(metavar="KEY", help="Use nodes with this taint too. Repeatable.")
    ] = None,
    namespace: Annotated[
        str | None,
        _for_cluster("--namespace", "-n", metavar="NAME", help="For the pods. Unset, the operator's."),
    ] = None,
    operator_namespace: Annotated[
        str | None, _for_cluster(metavar="NAME", help=f"Where the chart is. Usually {_OPERATOR_NAMESPACE}.")
    ] = None,
    image: Annotated[
        str | None, _for_cluster(metavar="NAME", help="Unset, the chart's runtime image.")
    ] = None,
    values: Annotated[
        list[Path] | None,
        _for_cluster(metavar="VALUES.yaml", help="In place of the installed network profiles."),
    ] = None,
    timeout: Annotated[
        int | None, _for_cluster(min=1, metavar="SECONDS", help="For the pods to start. Usually 600.")
    ] = None,
    context: Context = None,
) -> None:
    """Measure latency and bandwidth between ranks, on this machine or in a cluster, for the planner."""
    device_type = _TYPES.get(devices)
    if not cluster:
        remote: dict[str, object] = {
            "node": node,
            "selector": selector,
            "max-nodes": max_nodes,
            "network": network,
        }
        remote |= {"tolerate": tolerate, "namespace": namespace, "operator-namespace": operator_namespace}
        remote |= {"image": image, "values": values, "timeout": timeout, "context": context}
        if given := next((name for name, value in remote.items() if value), None):
            raise UserError(f"--{given} is for a probe in a cluster; add --cluster, or leave it out")
        if forget:
            _say("Removed the stored figures." if links.forget(device_type) else "No figures were stored.")
            return
        if busy := is_busy():
            _say("This machine is busy, so its links will seem slower than they are.")
        result = probe_this_machine(device_type, ranks, seconds, _say)
        _print(result, output)
        if store is None and busy:
            _say("Nothing was stored. Try again when the machine is idle, or pass --store.")
        elif store is not False:
            _say(f"Plans for this machine now use these figures, from {links.store(result)}")
        return

    # The Kubernetes client would slow every command's start.
    from autostage.cli.cluster.connection import Connection
    from autostage.cli.probing import cluster as in_cluster

    options = in_cluster.ProbeOptions(
        operator_namespace=operator_namespace or _OPERATOR_NAMESPACE,
        names=node or (),
        selector=selector,
        max_nodes=max_nodes or in_cluster.ProbeOptions.max_nodes,
        device_type=device_type,
        ranks=ranks,
        network=network,
        tolerate=tolerate or (),
        image=image,
        values=values or (),
        trial_seconds=seconds,
        start_seconds=timeout or in_cluster.ProbeOptions.start_seconds,
    )
    connection = Connection(namespace or options.operator_namespace, context)
    if forget:
        _say(f"Removed the figures from {format_count(in_cluster.forget(connection, options), 'node')}.")
        return
    cluster_probe = in_cluster.ClusterProbe(connection, options, _say)
    if store:
        cluster_probe.check_may_store()
    result = cluster_probe.run()
    _print(result, output)
    if store:
        _say(f"Stored on {format_count(cluster_probe.store(result), 'node')}. New plans use these figures.")
    else:
        _say("Nothing was stored. With --store, the operator plans by these figures.")


def _print(result: ProbeResult, output: OutputFormat) -> None:
    lines = [result.model_dump_json(indent=2)] if output == OutputFormat.JSON else result_lines(result)
    print(*lines, sep="\n", flush=True)


def _say(text: str) -> None:
    print(text, file=sys.stderr)
