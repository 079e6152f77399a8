"""The status of an AutoParallelJob. It is also all that the operator remembers about a job."""

from collections import Counter
from datetime import datetime
from typing import Literal, get_args

from pydantic import Field

from autostage.api.base import Contract
from autostage.api.resources.corrections import Corrections

Phase = Literal[
    "Pending", "Tracing", "Waiting", "Starting", "Running", "Restarting", "Suspended", "Succeeded", "Failed"
]
PHASES: tuple[Phase, ...] = get_args(Phase)
TERMINAL_PHASES: tuple[Phase, ...] = ("Succeeded", "Failed")

ConditionType = Literal["Planned", "Admitted", "Running", "Suspended", "Complete", "Failed"]


class Condition(Contract):
    """A standard Kubernetes condition."""

    type: str
    """Planned, Admitted, Running, Suspended, Complete or Failed."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause in one CamelCase word, for programs."""
    message: str = ""
    """The cause and the remedy, for people."""
    last_transition_time: datetime
    """When status last changed."""
    observed_generation: int | None = None
    """The generation of the spec that it describes."""


class JobProgress(Contract):
    """The latest step and loss that training reported."""

    step: int
    """The last optimizer step that was reported."""
    first_step: int | None = None
    """The step that the output folder had reached when the job began, if it held a run."""
    loss: float
    """Training loss at that step."""
    eval_loss: float | None = None
    """Loss over eval_dataset at the last evaluation."""
    step_seconds: float | None = None
    """Measured time of a step."""
    attempt: int | None = None
    """The attempt that reported it."""
    stage_seconds: list[float] | None = None
    """Measured time that each stage of a pipeline computes in a step."""


class PodSummary(Contract):
    """One stage pod of a plan."""

    name: str
    """Name of the pod."""
    node: str
    """The node that it is pinned to."""
    stage: int
    """Its lowest stage."""
    stages: list[int] | None = None
    """All of its stages, if it has several."""
    devices: int
    """Devices that it holds."""
    layers: str
    """The modules of its stages."""
    peak_memory_bytes: int
    """Predicted peak memory of the fullest device of its stages."""


class AggregatorSummary(Contract):
    """One aggregator pod of a plan."""

    name: str
    """Name of the pod."""
    node: str
    """The node whose aggregation slot it holds."""


class PlanSummary(Contract):
    """The main figures of a plan. The whole plan is too large for a status."""

    devices: int
    """Devices in all: stages x replicas x context x tensor."""
    stages: int
    """Pipeline stages."""
    replicas: int
    """Data-parallel copies of each stage."""
    tensor: int
    """Devices that share each attention and MLP block."""
    context: int = 1
    """Devices that share each sample's tokens."""
    expert: int = 1
    """Devices that divide the experts."""
    sharded: bool
    """Weights and optimizer state are spread over the replicas."""
    microbatches: int
    """Forward passes of each replica in one step."""
    schedule: str
    """Order of forward and backward passes."""
    placer: str
    """The search that found the plan."""
    step_seconds: float
    """Predicted time of a step."""
    lower_bound_seconds: float | None = None
    """A lower bound on the predicted step time of any plan on as many of the free devices."""
    bottleneck: str | None = None
    """What limits the step time."""
    network_profile: str | None = None
    """The network profile that the pods got. Without one they talk over TCP."""
    exchange: str | None = None
    """How replicas add up their gradients: ring, hierarchical, aggregator or switch."""
    aggregators: list[AggregatorSummary] | None = None
    """The aggregator pods, which add up the replicas' gradients."""
    step_seconds_without_slots: float | None = None
    """Predicted time of a step without aggregators or reduction in switches. Slots go to the jobs that
    gain the most."""
    stop_seconds: int | None = None
    """How long its pods may take to finish a step and save it."""
    memory_share: float | None = None
    """Predicted peak memory, as a fraction of the usable memory of its fullest device."""
    config_map: str
    """The ConfigMap that holds the whole plan."""
    pods: list[PodSummary]
    """The stage pods. The first holds rank 0."""
    notes: list[str] | None = None
    """Remarks from the tracer and the planner."""

    @property
    def pod_names(self) -> set[str]:
        """The names of the stage pods and the aggregator pods."""
        return {pod.name for pod in self.pods} | {pod.name for pod in self.aggregators or []}

    @property
    def devices_by_node(self) -> Counter[str]:
        return Counter(pod.node for pod in self.pods for _ in range(pod.devices))


class FailureSummary(Contract):
    """Why an attempt ended early."""

    reason: str
    """The cause in one CamelCase word."""
    message: str
    """The cause, for people."""
    pod: str
    """The pod that failed first. If it has ended, it is kept for its logs."""
    time: datetime
    """When the operator saw it."""
    node: str | None = None
    """The pod's node, if the node may be the cause."""


class AvoidedNode(Contract):
    """A node that a job avoids, because an attempt failed on it."""

    name: str
    """Name of the node."""
    faults: int = 0
    """Faults of its GPUs, driver or network that the job has met."""
    not_before: datetime
    """The job does not use the node before this time."""
    until: datetime
    """Before this time, the job uses the node only if no other will do."""


class OutputPlace(Contract):
    """A job's output folder."""

    claim_name: str
    """The PersistentVolumeClaim."""
    path: str
    """The folder inside it."""
    locks: list[str] | None = None
    """Digests of the folder's path and of its parents' paths. Set once no other job can write there."""


class Applied(Contract):
    """Settings that are fixed when a job is applied and traced, so that all attempts run the same job."""

    output: OutputPlace | None = None
    """Where the results go."""
    discards_output: bool | None = None
    """The job keeps no model and no checkpoints."""
    code_digest: str | None = None
    """A digest of the files that were copied from spec.code."""
    image: str | None = None
    """The image that traced the model, by its digest where the node gave one. Every attempt runs it."""
    sets_fs_group: bool | None = None
    """The pods may set an fsGroup, since the job's volumes were empty or already belonged to that group."""


class Scheduling(Contract):
    """What the scheduler has done to a job, and must remember about it."""

    resizes: int = 0
    """Times that the job was stopped to continue under another plan."""
    preemptions: int = 0
    """Times that it was stopped to give all of its devices to another job."""
    start_seconds: float | None = None
    """Time from the latest admission to the first progress. A new plan must save more than this."""
    training_since: datetime | None = None
    """When the present attempt first reported progress. The minimum run time counts from here."""
    place_kept_until: datetime | None = None
    """Before this time the job goes ahead of all waiting jobs, since it stopped only to start again."""
    step_seconds_before: float | None = None
    """The step time before measured stage times last changed the plan. They change it again only if steps
    became faster."""
    aggregator_losses: int | None = None
    """Times that an aggregator was lost, or could not be started."""
    no_aggregators_until: datetime | None = None
    """After such a loss, the job gets no aggregator before this time."""
    avoided_nodes: list[AvoidedNode] | None = None
    """Nodes on which an attempt went wrong."""
    unproven_faults: int | None = None
    """Faults that were blamed on the cluster since the job last made progress. Beyond a limit they count
    as failures."""
    furthest_step: int | None = None
    """The step that the job had reached when that count began."""

    def has_no_aggregators(self, now: float) -> bool:
        return self.no_aggregators_until is not None and now < self.no_aggregators_until.timestamp()


class JobStatus(Contract):
    """The `status` of an AutoParallelJob."""

    phase: Phase | None = None
    """Where the job is in its life. Succeeded and Failed are final."""
    message: str | None = None
    """What the job is doing or waiting for, or why it ended."""
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    attempt: int = 0
    """Number of the newest set of stage pods. It is part of their names."""
    restarts: int = 0
    """Times that the job's pods were replaced after a failure or a disruption."""
    failures: int = 0
    """Failures that count against backoffLimit. Deleted and evicted pods, and faults of nodes, do not."""
    start_time: datetime | None = None
    """When the job was first seen, or last resumed. activeDeadlineSeconds counts from here."""
    retry_time: datetime | None = None
    """After a failure, no pod is made before this time."""
    completion_time: datetime | None = None
    """When the job succeeded or failed. ttlSecondsAfterFinished counts from here."""
    applied: Applied | None = None
    """What was fixed when the job was applied and traced."""
    released: bool | None = None
    """The job has ended, and the objects that only its pods needed have been deleted."""
    steps: int | None = None
    """The job's last step, where training.steps does not give it: with epochs, or after an early stop."""
    progress: JobProgress | None = None
    """What training last reported."""
    plan: PlanSummary | None = None
    """The plan of the newest attempt."""
    queue: str | None = None
    """The AutoParallelQueue that admitted the newest attempt."""
    scheduling: Scheduling = Field(default_factory=Scheduling)
    """The job's resizes and preemptions, and what else the scheduler remembers about it."""
    corrections: Corrections | None = None
    """Corrections to the planner's estimates of memory and speed, from earlier attempts."""
    last_failure: FailureSummary | None = None
    """The first cause of the latest failure or disruption."""
    warnings: list[str] | None = None
    """Settings that are allowed, but probably not what you want."""
    conditions: list[Condition] = Field(default_factory=list)
    """The standard Kubernetes conditions."""

    @property
    def finished(self) -> bool:
        return self.phase in TERMINAL_PHASES

    def condition(self, kind: ConditionType) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    def holds(self, kind: ConditionType) -> bool:
        condition = self.condition(kind)
        return condition is not None and condition.status == "True"
