"""`autostage plan`, which shows how a job would be split."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from autostage.api.errors import UserError
from autostage.api.manifests.helm_values import read_settings, with_default_template
from autostage.api.manifests.reading import read_nodes
from autostage.cli.local.job import open_job
from autostage.cli.local.links import with_named_links
from autostage.cli.options import (
    LinksOption,
    ManifestArgument,
    OutputFormat,
    ValuesOption,
    check_values_have_cluster,
)
from autostage.cli.terminal.plan_table import print_plan
from autostage.operator.nodes.inventory import topology_for


def plan(
    manifest: ManifestArgument,
    cluster: Annotated[
        Path | None,
        typer.Option(metavar="NODES.yaml", help="Plan for what `kubectl get nodes,pods -A -o yaml` printed."),
    ] = None,
    values: ValuesOption = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Time the model's ops on this machine, as `autostage run` does.")
    ] = False,
    output: Annotated[
        OutputFormat, typer.Option("--output", "-o", help="How to print the plan.")
    ] = OutputFormat.TABLE,
    links: LinksOption = None,
) -> None:
    """Show how a job would be split, on this machine or on a cluster, without training it."""
    check_values_have_cluster(values, cluster)
    if measure and cluster:
        raise UserError(
            "--measure times this machine's devices, not those in --cluster; leave one of them out"
        )
    settings = read_settings(values or [])
    with open_job(manifest, links) as job:
        spec = with_default_template(job.assignment.spec, values or [])
        topology = topology_for(spec, *read_nodes(cluster), settings=settings) if cluster else None
        chosen = job.plan(topology and with_named_links(topology, links), measure=measure)
    if output == OutputFormat.JSON:
        print(chosen.model_dump_json(indent=2))
    else:
        print_plan(chosen, Console())
