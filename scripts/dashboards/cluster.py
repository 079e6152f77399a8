"""Who holds the GPUs, who waits and why, and whether the operator keeps up.

Gauges take the `max` over the operator's copies, and counts the `sum`.
"""

from grafana_foundation_sdk.builders.dashboard import CustomVariable
from grafana_foundation_sdk.models.dashboard import Dashboard, DynamicConfigValue, VariableOption

from scripts.dashboards.parts import OPERATOR, Panel, aggregate, areas, assemble, bars, lines, listing, number

_OF_TYPE = 'device_type="$device_type"'
_JOB_LINK = (
    "/d/autostage-job?var-namespace=${__data.fields.tenant}&var-job=${__data.fields.autostage_dev_job}"
    "&${datasource:queryparam}&${__url_time_range}"
)


def _gauge(name: str, by: str = "", *matchers: str) -> str:
    return aggregate("max", by, f"autostage_{name}{{{', '.join([OPERATOR, *matchers])}}}")


def _increase(name: str, by: str = "", window: str = "1h") -> str:
    return aggregate("sum", by, f"increase(autostage_{name}{{{OPERATOR}}}[{window}])")


def _quantile(share: float, name: str, by: str = "le", window: str = "1h") -> str:
    return f"histogram_quantile({share}, {_increase(f'{name}_duration_seconds_bucket', by, window)})"


def _overview() -> list[Panel]:
    not_running = _gauge("job_status_phase", "tenant, autostage_dev_job, phase, reason", 'phase!="Running"')
    link = DynamicConfigValue("links", [{"title": "The job's dashboard", "url": _JOB_LINK}])
    return [
        number("Running jobs", "none", _gauge("jobs", "", 'phase="Running"')),
        number("Waiting jobs", "none", _gauge("jobs", "", 'phase="Waiting"')),
        number("Longest wait", "s", _gauge("queue_oldest_wait_seconds")),
        number("GPUs held", "none", f"sum({_gauge('tenant_gpus', 'tenant')}) or vector(0)"),
        number("GPUs in the cluster", "none", _gauge("cluster_gpus")),
        number("Operators leading", "none", f"sum(autostage_leader{{{OPERATOR}}}) or vector(0)"),
        areas("Jobs by phase", "none", {"{{phase}}": _gauge("jobs", "phase")}, 12),
        listing("Jobs that are not running", not_running, 12).override_by_name("autostage_dev_job", [link]),
    ]


def _queues() -> list[Panel]:
    amounts = ("used", "guaranteed", "limit")
    devices = {f"{{{{queue}}}} {a}": _gauge(f"queue_{a}_devices", "queue", _OF_TYPE) for a in amounts}
    gpus = {
        f"{{{{queue}}}} {{{{product}}}} {a}": _gauge(f"queue_{a}_gpus", "queue, product") for a in amounts
    }
    waits = {f"{{{{queue}}}} p{p}": _quantile(p / 100, "queue_wait", "le, queue") for p in (50, 95)}
    return [
        lines("Use against quota ($device_type)", "none", devices),
        lines("Use against quota, by GPU type", "none", gpus),
        lines("Preemptions an hour", "none", {"{{queue}}": _increase("queue_preemptions_total", "queue")}),
        areas(
            "Waiting jobs ($device_type)",
            "none",
            {"{{queue}}": _gauge("queue_waiting_jobs", "queue", _OF_TYPE)},
        ),
        lines(
            "Oldest wait ($device_type)",
            "s",
            {"{{queue}}": _gauge("queue_oldest_wait_seconds", "queue", _OF_TYPE)},
        ),
        lines("Waits that ended in the hour before", "s", waits),
    ]


def _tenants() -> list[Panel]:
    seconds = _increase("tenant_gpu_seconds_total", "tenant", "$__range")
    slots = {
        "{{kind}} held": _gauge("aggregation_used_slots", "kind"),
        "{{kind}} declared": _gauge("aggregation_slots", "kind"),
    }
    return [
        areas("GPUs held", "none", {"{{tenant}}": _gauge("tenant_gpus", "tenant")}, 12),
        bars("GPU-hours in the time shown", f"sort_desc({seconds} / 3600)", "tenant", 12),
        lines("Slots for aggregation", "none", slots, 24),
    ]


def _operator() -> list[Panel]:
    recent = {
        "reconcile": _quantile(0.95, "reconcile", window="$__rate_interval"),
        "admission pass": _quantile(0.95, "admission_pass", window="$__rate_interval"),
    }
    planning = {f"p{p}": _quantile(p / 100, "planning") for p in (50, 95)}
    return [
        areas("Restarts an hour", "none", {"{{cause}}": _increase("job_restarts_total", "cause")}),
        areas("Interruptions an hour", "none", {"{{cause}}": _increase("job_interruptions_total", "cause")}),
        lines("Planning time in the hour before", "s", planning),
        lines("Reconcile errors an hour", "none", {"errors": _increase("reconcile_errors_total")}),
        lines("Jobs to reconcile", "none", {"jobs": _gauge("reconcile_queue_depth")}),
        lines("Reconcile and admission time, p95", "s", recent),
    ]


def dashboard() -> Dashboard:
    choices = [VariableOption(kind == "gpu", kind, kind) for kind in ("gpu", "cpu")]
    device_type = CustomVariable("device_type").values("gpu,cpu").options(choices).current(choices[0])
    rows = {"Overview": _overview(), "Queues": _queues(), "Tenants": _tenants(), "Operator": _operator()}
    return assemble("cluster", [device_type], rows)
