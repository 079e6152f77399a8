"""Cuts each object down to the fields that the operator reads, before it is cached.

Tenants create most objects, so the operator's memory must not depend on their size.
"""

import json

from autostage.api.documents.reports import GRAPH_KEY, MAX_PROGRESS_LENGTH, PROGRESS_KEY, STEPS_KEY
from autostage.api.hardware.gpus import GPUS_ANNOTATION
from autostage.api.hardware.links import links_annotations
from autostage.api.hardware.node_faults import FAULTS_ANNOTATION
from autostage.api.resources.job import GROUP, JOB_LABEL
from autostage.api.resources.status import TERMINAL_PHASES
from autostage.operator.core.job import IMAGE_ANNOTATION, MAX_SPEC_BYTES, OUTPUT_ANNOTATION, TOO_LARGE
from autostage.operator.core.objects import (
    FINALIZER,
    REQUIRED,
    Object,
    condition_of,
    dig,
    is_tracked,
    owner_key,
    owning_job,
    pick,
)
from autostage.operator.kube.graphs import GraphCache

_IDENTITY = ("namespace", "name", "uid", "resourceVersion")
_TIMES = ("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds")
_COUNTED = ("nodeName", "overhead", "resources", "priorityClassName", "activeDeadlineSeconds")
_OUR_LABELS = 16


def trim_job(job: Object) -> Object:
    spec, extra = job.get("spec") or {}, {}
    if dig(job, "status", "phase") in TERMINAL_PHASES:
        spec = pick(spec, "ttlSecondsAfterFinished")
    elif _is_too_large(spec):
        spec, extra = pick(spec, "ttlSecondsAfterFinished"), {TOO_LARGE: True}
    metadata = pick(job["metadata"], *_IDENTITY, *_TIMES, "generation")
    return pick(job, "apiVersion", "kind", "status") | {"metadata": metadata, "spec": spec} | extra


def _is_too_large(spec: Object) -> bool:
    try:
        return len(json.dumps(spec, ensure_ascii=False)) > MAX_SPEC_BYTES
    except RecursionError:
        return True


def trim_pod(pod: Object) -> Object:
    """For pods that belong to no job, which are most of a cluster, keeps only what they take from a node."""
    whole = pod["spec"]
    spec = pick(whole, *_COUNTED)
    for part in ("containers", "initContainers"):
        spec[part] = [pick(one, "name", "image", "resources", "restartPolicy") for one in whole.get(part, [])]
    spec["volumes"] = [volume for volume in whole.get("volumes", []) if "persistentVolumeClaim" in volume]
    if not owner_key(pod):
        metadata = pick(pod["metadata"], *_IDENTITY)
        return {"metadata": metadata, "spec": spec, "status": pick(pod.get("status"), "phase")}
    if terms := dig(whole, "affinity", "nodeAffinity", REQUIRED, "nodeSelectorTerms"):
        pinned = {"nodeSelectorTerms": [{"matchFields": (terms[0].get("matchFields") or [])[-4:]}]}
        spec["affinity"] = {"nodeAffinity": {REQUIRED: pinned}}
    metadata = _of_child(pod) | {"finalizers": [FINALIZER] * is_tracked(pod)}
    status = pick(pod.get("status"), "phase", "reason", "message", "startTime")
    for part, fields in (
        ("conditions", ("type", "status", "reason", "message")),
        ("containerStatuses", ("name", "image", "imageID", "state")),
        ("initContainerStatuses", ("name", "image", "state")),
    ):
        status[part] = [pick(one, *fields) for one in dig(pod, "status", part) or []]
    return pick(pod, "apiVersion", "kind") | {"metadata": metadata, "spec": spec, "status": status}


def trim_node(node: Object) -> Object:
    ready = {"type": "Ready", "status": "Unknown"}
    ready |= pick(condition_of(node, "Ready"), "status", "lastTransitionTime")
    metadata = pick(node["metadata"], *_IDENTITY, *_TIMES, "labels")
    kept = (GPUS_ANNOTATION, FAULTS_ANNOTATION, *links_annotations())
    return {
        "metadata": metadata | {"annotations": pick(node["metadata"].get("annotations"), *kept)},
        "spec": pick(node.get("spec"), "taints", "unschedulable"),
        "status": {**pick(node.get("status"), "allocatable"), "conditions": [ready]},
    }


def trim_config_map(item: Object, graphs: GraphCache) -> Object:
    """Replaces a report's graph by its digest in `graphs`, and drops the data of assignments and code."""
    whole, data = (item.get("data") or {}) if owning_job(item) and not item.get("immutable") else {}, {}
    if whole.get(GRAPH_KEY):
        data[GRAPH_KEY] = graphs.keep(whole[GRAPH_KEY])
    for key in whole.keys() & {PROGRESS_KEY, STEPS_KEY}:
        data[key] = whole[key][:MAX_PROGRESS_LENGTH]
    return pick(item, "apiVersion", "kind") | {"metadata": _of_child(item), "data": data}


def trim_quota(quota: Object) -> Object:
    return pick(quota, "apiVersion", "kind", "spec") | {"metadata": pick(quota["metadata"], *_IDENTITY)}


def _of_child(item: Object) -> Object:
    metadata, owner = item["metadata"], owning_job(item)
    labels = metadata.get("labels") or {}
    ours = [name for name in labels if name.startswith(f"{GROUP}/")]
    ours = sorted(ours, key=lambda name: not name.startswith(JOB_LABEL))[:_OUR_LABELS]
    annotations = pick(metadata.get("annotations"), OUTPUT_ANNOTATION, IMAGE_ANNOTATION)
    return pick(metadata, *_IDENTITY, *_TIMES) | {
        "labels": pick(labels, *ours),
        "annotations": {name: text[:1024] for name, text in annotations.items()},
        "ownerReferences": [owner] if owner else [],
    }
