"""Two teams on one cluster."""

import json

import pytest

from autostage.api.documents.assignment import METRICS_PORT, RENDEZVOUS_PORT
from autostage.api.resources.job import JOB_LABEL
from tests.e2e.gating import GatedJob, cpu_pool
from tests.operator.driving import Pool, await_reason, gpu_pool, holding, queues, stage_pods
from tests.operator.fixtures import GPU, exited


@pytest.mark.slow
def test_a_borrower_shrinks_for_the_owner_and_grows_back_without_losing_a_step(cluster):
    with (
        cluster.fresh_namespace() as a,
        cluster.fresh_namespace() as b,
        cpu_pool(a, 1, devices=2) as (_, pod),
    ):
        share = {"cpuDevices": {"guaranteed": 1}, "minRunSeconds": 0}
        with queues(
            cluster, a={"namespaces": [a.namespace], **share}, b={"namespaces": [b.namespace], **share}
        ):
            borrower = GatedJob(a, "borrower", pod, 1000, devices={"type": "cpu", "max": 2})
            assert borrower.training()["plan"]["devices"] == 2
            a.wait(
                lambda: a.get("apq", "a")["status"]["cpuDevices"] == {"used": 2, "borrowed": 1}, "the loan"
            )

            owner = GatedJob(b, "owner", pod, 100, devices={"type": "cpu"})
            assert borrower.training(after_attempt=1)["plan"]["devices"] == 1
            assert owner.training()["queue"] == "b"
            owner.finish_and_compare()

            assert borrower.training(after_attempt=2)["plan"]["devices"] == 2
            status = borrower.finish_and_compare()
    assert (status["attempt"], status["restarts"], status["scheduling"]["resizes"]) == (3, 0, 2)
    assert borrower.steps_done() == len(borrower.seen_steps) == 1000


def test_a_tenant_is_kept_from_anothers_queue_reports_and_ranks(cluster):
    with (
        cluster.fresh_namespace() as a,
        cluster.fresh_namespace() as b,
        gpu_pool(a, nodes=1, gpus=4) as pool,
        queues(
            cluster,
            a={"namespaces": [a.namespace], "gpus": {"guaranteed": 2}},
            b={"namespaces": [b.namespace]},
        ),
    ):
        theirs = Pool(b, pool.name, pool.nodes)
        pool.run(pool.job(queue="a"))
        theirs.submit(theirs.job(queue="a"))
        assert "may not use a queue a" in await_reason(b, "job", "Admitted", "NoQueue")

        def may_report(namespace):
            (account,) = cluster.within(namespace).items("serviceaccounts", JOB_LABEL)
            (report,) = (c["metadata"]["name"] for c in a.items("configmaps") if "graph" in c.get("data", {}))
            user = f"--as=system:serviceaccount:{namespace}:{account['metadata']['name']}"
            return not a.run(
                "kubectl", "auth", "can-i", "patch", f"configmap/{report}", user, check=False
            ).returncode

        assert may_report(a.namespace) and not may_report(b.namespace)

        (policy,) = (item["spec"] for item in a.items("networkpolicies"))
        selector = ",".join(map("=".join, policy["podSelector"]["matchLabels"].items()))
        assert len(a.items("pods", selector)) == len(stage_pods(a, "job")) == 2
        own, others = policy["ingress"]
        assert own == {"from": [{"podSelector": policy["podSelector"]}]}
        assert [port["port"] for port in others["ports"]] == [METRICS_PORT] != [RENDEZVOUS_PORT]


def test_a_users_text_stays_text(namespace):
    text = "$(HOME) `id` {{ .Values }} %s\nkind: Secret"
    with gpu_pool(namespace) as pool:
        first, _ = pool.run(pool.job(params={"note": text}, backoffLimit=0))
        assert "`id`" not in json.dumps(namespace.get("pod", first))
        pool.set_status(first, exited(1, {"reason": "UserCodeError", "message": text}))
        assert text in await_reason(namespace, "job", "Failed", "BackoffLimitExceeded")
        namespace.wait(
            lambda: any(text in event["message"] for event in namespace.items("events")), "the Event"
        )


@pytest.mark.slow
def test_two_jobs_never_take_half_of_a_quota_each_and_nothing_holds_up_their_namespace(namespace):
    with gpu_pool(namespace, nodes=2, gpus=2) as pool:
        namespace.kubectl("create", "quota", "gpus", f"--hard=requests.{GPU}=3")
        namespace.wait(lambda: namespace.get("quota", "gpus")["status"].get("hard"), "the quota to apply")
        pool.submit(pool.job("first"), pool.job("second"))
        pool.running("first")
        assert "exceeded quota" in await_reason(namespace, "second", "Admitted", "Refused")
        assert (len(holding(namespace, "first")), namespace.get("apj", "second")["status"]["attempt"]) == (
            2,
            0,
        )
        namespace.kubectl("delete", "namespace", namespace.namespace, "--timeout=120s")


def test_the_api_server_refuses_a_queue_that_makes_no_sense(cluster):
    for spec, words in (
        ({"namespaces": []}, "at least 1"),
        ({"namespaces": ["a"], "gpus": {"guaranteed": 3, "limit": 2}}, "must not be above limit"),
        (
            {"namespaces": ["a"], "gpus": {"limit": 2}, "gpuTypes": [{"product": "A", "guaranteed": 3}]},
            "add up",
        ),
        ({"namespaces": ["a"], "gpuTypes": [{"product": "A"}, {"product": "A"}]}, "Duplicate"),
    ):
        queue = {
            "apiVersion": "autostage.dev/v1alpha1",
            "kind": "AutoParallelQueue",
            "metadata": {"name": "q"},
        }
        arguments = ("create", "--dry-run=server", "-f", "-")
        assert (
            words
            in cluster.run(
                "kubectl", *arguments, stdin=json.dumps(queue | {"spec": spec}), check=False
            ).stderr
        )
