"""Predicts or measures one point of a scaling study."""

from dataclasses import dataclass

from autostage import placement
from autostage.api.documents.assignment import Assignment
from autostage.api.documents.graph import Graph
from autostage.api.documents.plan import Plan
from autostage.api.documents.profile import Profile
from autostage.api.documents.reports import OUT_OF_MEMORY, STOPPED
from autostage.api.errors import UserError
from autostage.api.manifests.cel import check_spec
from autostage.api.resources.job import Devices, JobSpec
from autostage.cli.scaling.hardware import Hardware, ThisMachine
from autostage.cli.scaling.trial import run_trial
from autostage.report import diagnosis
from autostage.report.scaling.study import FailureKind, PointFailure, PointResult, Study, VariantSizes
from autostage.report.scaling.sweep import Setting, Sweep
from autostage.runtime import local
from autostage.runtime.data.cost import DataCost
from autostage.runtime.launcher import launcher
from autostage.runtime.profiling.request import ProfileRequest

_ENDS_THE_STUDY = (STOPPED, "InvalidEntrypoint")
_SHORT_OF_MEMORY = (OUT_OF_MEMORY, "InsufficientMemory")


def spec_at(job: JobSpec, sweep: Sweep, setting: Setting) -> JobSpec:
    """Returns the job's spec at one point. Raises UserError if the job's pins rule that point out."""
    if setting.devices % job.pinned_devices:
        raise UserError(
            f"the pins in spec.parallelism need a multiple of {job.pinned_devices} devices; "
            "change --devices, or remove the pins"
        )
    # Points are comparable only if all are compiled or none is.
    settings = {"global_batch_size": setting.batch, "compile": bool(job.training.compile)}
    spec = job.model_copy(
        update={
            "params": job.params | sweep.variants[setting.variant],
            "training": job.training.model_copy(update=settings),
            "devices": Devices(type=job.devices.type, min=setting.devices, max=setting.devices),
        }
    )
    check_spec(spec)
    return spec


def check_some_point_is_legal(job: JobSpec, sweep: Sweep) -> None:
    errors = []
    for setting in sweep.settings:
        try:
            spec_at(job, sweep, setting)
            return
        except UserError as error:
            errors.append(error)
    raise errors[0]


@dataclass
class _Traced:
    graph: Graph
    profiles: list[Profile]
    data: DataCost


class PointEvaluator:
    """Plans each point and gives its result, or why it cannot run. Each variant is traced once."""

    def __init__(self, job: Assignment, hardware: Hardware, study: Study, steps: int | None) -> None:
        """`steps` is the length of each run, if the study is measured."""
        self._job, self._hardware, self._study, self._steps = job, hardware, study, steps
        self._latest: dict[int, _Traced | UserError] = {}
        """The latest variant's trace or error, by its index. A variant's points are evaluated in a row."""

    def evaluate(self, setting: Setting) -> PointResult | PointFailure:
        kind: FailureKind = "no plan"
        try:
            spec = spec_at(self._job.spec, self._study.sweep, setting)
            assignment, kind = self._job.model_copy(update={"spec": spec}), "failed"
            traced, kind = self._traced(setting.variant, assignment), "no plan"
            plan = placement.plan(traced.graph, self._hardware.topology(spec), spec, profiles=traced.profiles)
            if self._study.mode == "predicted":
                return self._predicted(spec, plan, traced.data)
            kind = "failed"
            return self._measured(assignment, plan)
        except UserError as error:
            if error.reason in _ENDS_THE_STUDY:
                raise
            return PointFailure("memory" if error.reason in _SHORT_OF_MEMORY else kind, error.message)

    def _traced(self, variant: int, assignment: Assignment) -> _Traced:
        known = self._latest.get(variant)
        if isinstance(known, UserError):
            raise known
        if known is None:
            return self._trace_variant(variant, assignment)
        if known.graph.fixed_micro_batch_size and not assignment.spec.training.micro_batch_size:
            # The tracer chose that size from the batch and the devices, so the graph holds for one point.
            return _Traced(*self._trace(assignment), known.data)
        return known

    def _trace_variant(self, variant: int, assignment: Assignment) -> _Traced:
        try:
            graph, profiles = self._trace(assignment)
            data = launcher.call("autostage.runtime.worker.data_timing:time_job_data", assignment)
        except UserError as error:
            self._latest = {variant: error}
            raise
        traced = _Traced(graph, profiles, data)
        self._latest = {variant: traced}
        parameters = sum(parameter.elements for parameter in graph.parameters)
        self._study.sizes[variant] = VariantSizes(parameters, data.sample_bytes, data.samples)
        return traced

    def _trace(self, assignment: Assignment) -> tuple[Graph, list[Profile]]:
        if self._study.mode == "predicted":
            return launcher.trace(assignment), []
        # As in `autostage run`, the plans that are to run come from this machine's op times.
        request = ProfileRequest(self._hardware.topology(assignment.spec).nodes[0])
        graph, profile = local.trace_and_measure(assignment, request)
        return graph, [profile] if profile else []

    def _predicted(self, spec: JobSpec, plan: Plan, data: DataCost) -> PointResult:
        wait_seconds = data.wait_seconds(spec.training, plan, self._hardware.loader_cores(spec))
        return PointResult(
            plan,
            plan.step_seconds + wait_seconds,
            plan.peak_flops_per_second,
            max(stage.peak_memory_bytes for stage in plan.stages),
            diagnosis.predicted(plan, wait_seconds),
            self._hardware.is_oversubscribed(spec),
        )

    def _measured(self, assignment: Assignment, plan: Plan) -> PointResult:
        assert isinstance(self._hardware, ThisMachine)
        if plan.device_type == "cpu":
            assignment = assignment.model_copy(update={"cores_per_device": self._hardware.cores_per_device})
        found = run_trial(assignment, plan, self._steps)
        flops, ratio = plan.step_flops, found.peak_flops_ratio
        return PointResult(
            plan,
            found.step_seconds,
            flops / found.step_seconds / ratio if flops and ratio else None,
            max(found.memory_bytes),
            diagnosis.measured(plan, found),
            self._hardware.is_oversubscribed(assignment.spec),
        )
