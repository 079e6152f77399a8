"""`autostage report`, which writes a plan and its run as an HTML page."""

import json
from pathlib import Path
from typing import Annotated

import typer

from autostage.api.errors import UserError
from autostage.api.manifests.helm_values import read_settings, with_default_template
from autostage.api.manifests.reading import read_nodes
from autostage.cli.local.job import open_job
from autostage.cli.options import Context, Namespace, check_values_have_cluster
from autostage.operator.nodes.inventory import topology_for
from autostage.report.destination import PAGE, TRACE, check_destination, write
from autostage.report.files import read_folder, read_plan_file
from autostage.report.inputs import ReportInputs


def report(
    output: Annotated[Path, typer.Option(metavar="FILE.html", help="Where to write the page.")],
    source: Annotated[
        Path | None,
        typer.Argument(metavar="[SOURCE]", help="An output folder, a plan's JSON, or a manifest to plan."),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Also write one step as a trace for Perfetto.")
    ] = None,
    cluster: Annotated[
        Path | None,
        typer.Option(metavar="NODES.yaml", help="With a manifest: plan for these nodes, as `plan` does."),
    ] = None,
    values: Annotated[
        list[Path] | None,
        typer.Option(metavar="VALUES.yaml", help="With --cluster: the chart's values. Repeatable."),
    ] = None,
    job: Annotated[
        str | None, typer.Option(metavar="NAME", help="In place of SOURCE: a job in the cluster.")
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Write a plan and its run as one HTML page, with the bottleneck at the top."""
    if (source is None) == (job is None):
        raise UserError("give either a SOURCE (an output folder, a plan or a manifest) or --job NAME")
    if job is None and (namespace or context):
        raise UserError(
            "--namespace and --context find a job in a cluster; add --job NAME, or leave them out"
        )
    check_values_have_cluster(values, cluster)
    if source and not source.exists():
        raise UserError(f"{source}: no such file or folder; for a job in a cluster, use --job NAME")
    is_manifest = source is not None and _is_manifest(source)
    if cluster and not is_manifest:
        raise UserError("--cluster is for planning a manifest, and this job has its plan; leave it out")
    check_destination(output, PAGE)
    if trace:
        check_destination(trace, TRACE)
        if trace.resolve() == output.resolve():
            raise UserError("--output and --trace are the same file; give each its own")

    if source is None:
        inputs = _from_cluster(job or "", namespace, context)
    elif is_manifest:
        inputs = _from_manifest(source, cluster, values or [])
    else:
        inputs = read_folder(source) if source.is_dir() else read_plan_file(source)
    _show(inputs, output, trace)


def _is_manifest(path: Path) -> bool:
    """Tells a manifest from a plan. Both may be JSON, but only a manifest has `kind`."""
    try:
        return not path.is_dir() and "kind" in json.loads(path.read_bytes())
    except (OSError, ValueError, TypeError, RecursionError):
        return path.suffix != ".json"


def _from_manifest(path: Path, cluster: Path | None, values: list[Path]) -> ReportInputs:
    settings = read_settings(values)
    with open_job(path) as job:
        spec = with_default_template(job.assignment.spec, values)
        topology = topology_for(spec, *read_nodes(cluster), settings=settings) if cluster else None
        plan = job.plan(topology)
    return ReportInputs(job.assignment.name, plan, job.graph)


def _from_cluster(name: str, namespace: str | None, context: str | None) -> ReportInputs:
    from autostage.cli.cluster.job import open_cluster_job

    job = open_cluster_job(name, namespace, context)
    if (plan := job.plan()) is None:
        raise UserError(
            f"job {job.name} has no plan yet; `autostage status {job.name}` says what it waits for"
        )
    return ReportInputs(f"{job.namespace}/{job.name}", plan, job.graph(), job.measurements())


def _show(inputs: ReportInputs, output: Path, trace: Path | None) -> None:
    from autostage.report.figures.bottleneck import bottleneck_figure
    from autostage.report.page import render_page
    from autostage.report.trace import render_trace

    write(output, render_page(inputs))
    if trace:
        write(trace, render_trace(inputs))
    found = bottleneck_figure(inputs)
    for notice in filter(None, [found.slowdown_warning, *inputs.notices]):
        typer.echo(f"Note: {notice}", err=True)
    diagnosis, side = (found.measured, "measured") if found.measured else (found.predicted, "predicted")
    print(f"Bottleneck ({side}): {diagnosis.cause}. {diagnosis.finding}")
    print(f"The report is in {output}" + (f", and the trace in {trace}" if trace else ""))
