"""`autostage scale`, which runs a scaling study."""

from pathlib import Path
from typing import Annotated

import typer

from autostage.api.errors import UserError
from autostage.api.resources.job import MAX_DEVICES
from autostage.cli.local.job import open_job
from autostage.cli.options import LinksOption, ManifestArgument, ValuesOption, check_values_have_cluster
from autostage.cli.scaling import axes


def scale(
    manifest: ManifestArgument,
    devices: Annotated[
        str | None,
        typer.Option(metavar="1,2,4", help="Device counts. Unset, they double up to all that are free."),
    ] = None,
    batch: Annotated[
        str | None, typer.Option(metavar="32,64", help="Global batch sizes. Unset, the job's own.")
    ] = None,
    param: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=A,B",
            help="Values for one of spec.params, such as the model's or a sample's size. Repeatable. "
            "'layers,width=[4,128],[8,256]' moves several together.",
        ),
    ] = None,
    samples: Annotated[
        str | None,
        typer.Option(metavar="1e6,1e8", help="Data set sizes to give an epoch's time for. Unset, its own."),
    ] = None,
    weak: Annotated[bool, typer.Option(help="Add points where the batch grows with the devices.")] = True,
    cluster: Annotated[
        Path | None,
        typer.Option(metavar="NODES.yaml", help="Predict for what `kubectl get nodes -o yaml` printed."),
    ] = None,
    values: ValuesOption = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Train each point briefly on this machine, and not predict it.")
    ] = False,
    steps: Annotated[
        int | None,
        typer.Option(min=3, help="With --measure: steps for each point, of which two warm up. Usually 20."),
    ] = None,
    min_efficiency: Annotated[
        float, typer.Option(help="The least strong scaling efficiency that a recommended size may have.")
    ] = 0.7,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Folder for the CSV and the plots.")
    ] = None,
    links: LinksOption = None,
) -> None:
    """Show how a job's speed moves with its model, data, batch and devices, and how many to ask for."""
    check_values_have_cluster(values, cluster)
    if measure and cluster:
        raise UserError("--measure trains on this machine, not on --cluster; leave one of them out")
    if steps and not measure:
        raise UserError("--steps is the length of a measured run; add --measure, or leave it out")
    if not 0 <= min_efficiency <= 1:
        raise UserError(f"--min-efficiency {min_efficiency:g} is not from 0 to 1; for 70% write 0.7")
    variants = axes.variants(param or [])
    counts, batches = axes.counts("--devices", devices, MAX_DEVICES), axes.counts("--batch", batch, 2**31 - 1)
    epoch_samples = axes.counts("--samples", samples, 10**15)

    from autostage.cli.scaling.evaluator import PointEvaluator, check_some_point_is_legal
    from autostage.cli.scaling.hardware import Hardware, SavedCluster, ThisMachine, default_device_counts
    from autostage.cli.scaling.runner import run_study
    from autostage.report.scaling.study import Study
    from autostage.report.scaling.sweep import Sweep

    saved = SavedCluster(cluster, values or [], links) if cluster else None
    with open_job(manifest, links) as job:
        spec = job.assignment.spec
        hardware: Hardware = saved or ThisMachine(job.this_machine())
        counts = counts or default_device_counts(spec, hardware.capacity(spec))
        if isinstance(hardware, ThisMachine):
            hardware.max_devices = counts[-1]
        sweep = Sweep(
            variants, batches or [spec.training.global_batch_size], counts, weak and len(counts) > 1
        )
        axes.check_size(len(sweep.settings))
        check_some_point_is_legal(spec, sweep)
        study = Study(
            job.assignment.name,
            "measured" if measure else "predicted",
            hardware.describe(spec),
            sweep,
            min_efficiency,
            epoch_samples,
        )
        run_study(study, PointEvaluator(job.assignment, hardware, study, steps), output)
