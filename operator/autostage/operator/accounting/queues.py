"""Which queue a job draws on, and what each queue may have."""

import logging
import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import numpy as np
from pydantic import ValidationError

from autostage.api.hardware.gpus import product_words
from autostage.api.resources.job import DeviceType
from autostage.api.resources.queue import QueueSpec, Quota
from autostage.operator.accounting.node_table import NodeTable
from autostage.operator.accounting.queue_quota import QueueQuota
from autostage.operator.core.objects import Object, name_of
from autostage.operator.core.verdicts import Obstacle

logger = logging.getLogger(__name__)

_LISTED = 5


class Queue:
    """One AutoParallelQueue, with a quota for each type of device."""

    def __init__(self, name: str | None, spec: QueueSpec, node_table: NodeTable) -> None:
        """Without a name, it stands for all jobs that have no queue."""
        self.name, self.spec = name, spec
        wanted = [product_words(quota.product) for quota in spec.gpu_types]
        kinds = {
            product: next(
                (i for i, words in enumerate(wanted) if words <= product_words(product)), len(wanted)
            )
            for product in set(node_table.products)
        }
        cpus = spec.cpu_devices or Quota()
        self.quotas: Mapping[DeviceType, QueueQuota] = {
            "gpu": QueueQuota(
                name or "",
                np.array([kinds[product] for product in node_table.products], np.int64),
                spec.gpus.guaranteed,
                _limit(spec.gpus),
                spec.weight,
                [*(quota.guaranteed for quota in spec.gpu_types), 0],
                [*map(_limit, spec.gpu_types), math.inf],
                metered=name is not None,
            ),
            "cpu": QueueQuota(
                name or "",
                node_table.zeros,
                cpus.guaranteed,
                _limit(cpus),
                spec.weight,
                metered=spec.cpu_devices is not None,
            ),
        }

    @property
    def guaranteed_gpus(self) -> int:
        return max(self.spec.gpus.guaranteed, sum(quota.guaranteed for quota in self.spec.gpu_types))


def _limit(quota: Quota) -> float:
    return math.inf if quota.limit is None else quota.limit


class Queues:
    """All the queues, and the rules that choose one for a job."""

    def __init__(self, items: Iterable[Object], node_table: NodeTable) -> None:
        self.named: dict[str, Queue] = {}
        self.none = Queue(None, QueueSpec(namespaces=["*"]), node_table)
        self._defined = False
        self._serving: dict[str, list[Queue]] = {}
        for item in sorted(items, key=name_of):
            self._defined = True
            try:
                self.named[name_of(item)] = Queue(
                    name_of(item), QueueSpec.model_validate(item["spec"]), node_table
                )
            except ValidationError as error:  # The definition may be a newer release's.
                logger.error("Queue %s admits nothing, since it cannot be read: %s", name_of(item), error)

    def admitting(self, namespace: str, wanted: str | None) -> Queue | Obstacle:
        """Returns the queue for a job there whose `spec.queue` is `wanted`, or why there is none."""
        if not self._defined:
            return self.none
        serving = self._of(namespace)
        choice = [queue for queue in serving if queue.name == wanted]
        if wanted is None:
            choice = [queue for queue in serving if namespace in queue.spec.namespaces] or serving
        if len(choice) == 1:
            return choice[0]
        names = " or ".join(str(queue.name) for queue in serving[:_LISTED])
        if not serving:
            message = (
                f"no AutoParallelQueue lists namespace {namespace}; ask the cluster's administrator for one"
            )
        elif wanted:
            message = f"namespace {namespace} may not use a queue {wanted}; apply the job again with {names}"
        else:
            message = (
                f"several queues serve namespace {namespace}; apply the job again with spec.queue {names}"
            )
        return Obstacle("NoQueue", message)

    def charged(self, namespace: str, admitted_by: str | None) -> Queue:
        """Returns the queue that pays for held devices. The admitting one may have gone, or come later."""
        serving = self._of(namespace)
        if queue := next((queue for queue in serving if queue.name == admitted_by), None):
            return queue
        usual = self.admitting(namespace, None)
        return usual if isinstance(usual, Queue) else next(iter(serving), self.none)

    def _of(self, namespace: str) -> list[Queue]:
        if namespace not in self._serving:
            self._serving[namespace] = [
                queue
                for queue in self.named.values()
                if any(fnmatchcase(namespace, pattern) for pattern in queue.spec.namespaces)
            ]
        return self._serving[namespace]
