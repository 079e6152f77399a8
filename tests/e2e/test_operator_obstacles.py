"""Whatever keeps a job from starting shows in `kubectl describe`, and leaves no device held."""

from collections.abc import Iterator

import pytest

from tests.cluster import Cluster
from tests.operator.driving import Pool, await_phase, await_reason, gpu_pool, holding
from tests.operator.fixtures import GIB, GPU, Object, graph

UNPULLABLE = "registry.invalid/trainer:1"

# name: (spec, condition, reason, part of the message)
BEFORE_TRACING: dict[str, tuple[Object, str, str, str]] = {
    "no-code": ({"code": {"configMap": "absent"}}, "Admitted", "ConfigMapNotFound", "ConfigMap absent"),
    "no-claim": ({"output": {"claimName": "absent"}}, "Admitted", "PersistentVolumeClaimNotFound", "absent"),
    "image": (
        {"template": {"spec": {"containers": [{"name": "trainer", "image": UNPULLABLE}]}}},
        "Admitted",
        "ImagePullFailed",
        UNPULLABLE,
    ),
    "nowhere": ({"pod": {"nodeSelector": {"no": "where"}}}, "Admitted", "Unschedulable", "selector"),
    "misspelt": ({"pod": {"toleratons": []}}, "Failed", "InvalidTemplate", 'unknown field "spec.toleratons"'),
    "malformed": (
        {"pod": {"containers": "trainer"}},
        "Failed",
        "InvalidJob",
        "spec.template.spec.containers",
    ),
    "command": (
        {"pod": {"containers": [{"name": "trainer", "command": ["torchrun"]}]}},
        "Failed",
        "InvalidTemplate",
        "spec.entrypoint",
    ),
    "root": ({"pod": {"securityContext": {"runAsUser": 0}}}, "Admitted", "Refused", "PodSecurity"),
    "account": ({"pod": {"serviceAccountName": "absent"}}, "Admitted", "Refused", '"absent" not found'),
}


@pytest.fixture(scope="module")
def pool(cluster: Cluster) -> Iterator[Pool]:
    with cluster.fresh_namespace() as inside, gpu_pool(inside) as found:
        inside.apply(*(found.job(name, **case[0]) for name, case in BEFORE_TRACING.items()))
        yield found


def assert_explained(cluster: Cluster, name: str, kind: str, reason: str, words: str) -> None:
    assert words in await_reason(cluster, name, kind, reason)

    def events() -> str:
        return cluster.kubectl("describe", "apj", name).partition("Events:")[2]

    cluster.wait(lambda: reason in events(), f"a {reason} Event")
    cluster.wait(lambda: not holding(cluster, name), "the devices to be free")


@pytest.mark.parametrize("name", BEFORE_TRACING)
def test_an_obstacle_before_tracing(pool: Pool, name: str) -> None:
    assert_explained(pool.cluster, name, *BEFORE_TRACING[name][1:])


def test_a_job_starts_once_its_code_arrives(pool: Pool) -> None:
    pool.cluster.apply(pool.job("late", code={"configMap": "late"}))
    await_reason(pool.cluster, "late", "Admitted", "ConfigMapNotFound")
    pool.cluster.config_map("late", {"train.py": ""})
    await_phase(pool.cluster, "late", "Tracing")


def test_a_model_that_cannot_fit_waits(pool: Pool) -> None:
    pool.submit(pool.job("huge"), model=graph(layer_bytes=100 * GIB))
    assert_explained(pool.cluster, "huge", "Admitted", "InsufficientMemory", "GiB")


def test_a_graph_that_cannot_be_used_fails_the_job(pool: Pool) -> None:
    pool.submit(pool.job("newer"), model=graph().model_copy(update={"version": 7}))
    pool.cluster.apply(pool.job("garbled"))
    pool.report("garbled", graph="not a graph")
    assert_explained(pool.cluster, "newer", "Failed", "VersionMismatch", "format version 7")
    assert_explained(pool.cluster, "garbled", "Failed", "InvalidGraph", "cannot be read")


def test_a_gang_that_half_fits_a_quota_is_rolled_back_until_it_fits(pool: Pool) -> None:
    with pool.cluster.fresh_namespace() as cluster:
        limited = Pool(cluster, pool.name, pool.nodes)
        # The other two leave room, but refuse any pod that names no request for them.
        cluster.kubectl("create", "quota", "gpus", f"--hard=requests.{GPU}=1,cpu=100,memory=1Ti")
        cluster.wait(lambda: cluster.get("quota", "gpus")["status"].get("hard"), "the quota to apply")
        limited.submit(limited.job())
        assert_explained(cluster, "job", "Admitted", "Refused", "exceeded quota")
        cluster.kubectl("delete", "quota", "gpus")
        limited.running("job", failures=0, restarts=0)
        assert len(holding(cluster, "job")) == 2
