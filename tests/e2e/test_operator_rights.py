"""What the chart's policies let the operator's account do, by dry runs on the real API server."""

import copy

import pytest

from autostage.operator.core.job import Job
from autostage.operator.core.objects import FINALIZER, UID_LABEL, key_of
from autostage.operator.kube.client import ELEVATED_LABEL, JOBS, NODES, PODS, POLICIES, ApiError, Kind
from autostage.operator.specs.children import report_channel, service
from autostage.operator.specs.isolation import network_policy
from autostage.operator.specs.pods import sample_pod
from autostage.sandbox.layout import OPERATOR_NAMESPACE
from tests.e2e.accounts import call, kubeconfig_of
from tests.operator.fixtures import manifest, template

DRY = {"dryRun": "All"}
SECRET = {"envFrom": [{"secretRef": {"name": "any"}}]}


class Account:
    """Each method returns the policy's refusal, or "" if the request would succeed."""

    def __init__(self, kubeconfig):
        self.kubeconfig = kubeconfig

    def ask(self, action):
        try:
            call(self.kubeconfig, action)
        except ApiError as error:
            assert "ValidatingAdmissionPolicy 'autostage-operator" in error.message, error
            return error.message
        return ""

    def create(self, item):
        return self.ask(lambda client: client.create(item, dry_run=True))

    def delete(self, kind, key):
        return self.ask(lambda client: client.request("DELETE", kind.path(*key), query=DRY))

    def patch(self, kind, key, patch):
        merge = "application/merge-patch+json"
        return self.ask(lambda client: client.request("PATCH", kind.path(*key), patch, DRY, merge))


@pytest.fixture(scope="module")
def operator(cluster, tmp_path_factory):
    system = cluster.within(OPERATOR_NAMESPACE)
    return Account(kubeconfig_of(system, "autostage-operator", tmp_path_factory.mktemp("account")))


@pytest.fixture(scope="module")
def team(cluster):
    """Pod Security refuses nothing here."""
    with cluster.fresh_namespace("privileged") as inside:
        yield inside


def suspended(cluster, name, **spec):
    """A real job, for which the operator makes nothing."""
    cluster.apply(manifest(name, suspend=True, **spec))
    return Job(cluster.get("autoparalleljobs", name))


def account(cluster, name):
    cluster.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}})


@pytest.fixture(scope="module")
def job(team):
    job = suspended(team, "real")
    team.apply(children(job)["ServiceAccount"], children(job)["Role"])  # Its pods and its binding need them.
    return job


def children(job):
    items = [sample_pod(job, "image", 1), *report_channel(job), service(job), network_policy(job, [])]
    return {item["kind"]: item for item in items}


def changed(item, **fields):
    """`spec__containers__0__env=...` sets that field, and None removes it."""
    item = copy.deepcopy(item)
    for path, value in fields.items():
        *parents, last = (int(part) if part.isdecimal() else part for part in path.split("__"))
        place = item
        for part in parents:
            place = place[part]
        place[last] = value
    return item


def foreign_pod(name, **metadata):
    spec = {"containers": [{"name": "main", "image": "none"}], "nodeSelector": {"no": "where"}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, **metadata}, "spec": spec}


def test_it_makes_what_a_job_needs_and_nothing_without_an_owner(operator, team, job):
    for kind, item in children(job).items():
        assert kind in ("Role", "ServiceAccount") or operator.create(item) == ""
        assert "one AutoParallelJob owns" in operator.create(changed(item, metadata__ownerReferences=None))
    assert operator.delete(Kind.of(children(job)["Role"]), key_of(children(job)["Role"])) == ""
    misnamed = changed(children(job)["ConfigMap"], metadata__name="aws-auth")
    assert "label and name" in operator.create(misnamed)


@pytest.mark.parametrize("name", ["kube-system", "kube-public", OPERATOR_NAMESPACE])
def test_no_job_and_no_write_in_a_system_namespace(operator, cluster, job, name):
    pod = changed(children(job)["Pod"], metadata__namespace=name, spec__serviceAccountName="default")
    assert "system namespace" in operator.create(pod)
    roots = Kind("v1", "ConfigMap"), (name, "kube-root-ca.crt")
    assert "system namespace" in operator.patch(*roots, {"data": {"more": "text"}})
    with pytest.raises(AssertionError, match="runs no job in a system namespace"):
        cluster.within(name).apply(manifest())


@pytest.mark.parametrize(
    ("kind", "fields", "refusal"),
    [
        ("Role", {"rules__0__resourceNames": None}, "only give access to its report"),
        ("Role", {"rules__0__resources": ["pods"], "rules__0__verbs": ["get"]}, "its report"),
        ("RoleBinding", {"subjects": [{"kind": "Group", "name": "system:authenticated"}]}, "its own Role"),
        ("RoleBinding", {"subjects__0__namespace": "default"}, "its own Role"),
        ("RoleBinding", {"roleRef__kind": "ClusterRole", "roleRef__name": "autostage-operator-jobs"}, "own"),
        ("Service", {"spec__selector": {"app": "database"}}, "only its pods"),
        ("Service", {"spec__clusterIP": None}, "headless"),
        ("NetworkPolicy", {"spec__podSelector": {}}, "only its pods"),
    ],
)
def test_a_jobs_object_reaches_no_further_than_the_job(operator, job, kind, fields, refusal):
    assert refusal in operator.create(changed(children(job)[kind], **fields))


def test_it_leaves_the_objects_of_others_alone(operator, team, job):
    others = [foreign_pod("other")] + [
        changed(item, metadata={"name": "other"}) for kind, item in children(job).items() if kind != "Pod"
    ]
    team.apply(*others)
    key = team.namespace, "other"
    for item in others:
        assert "only the objects of AutoParallelJobs" in operator.delete(Kind.of(item), key)
    adopted = {"metadata": {"labels": {UID_LABEL: job.uid}}}
    assert operator.patch(Kind("v1", "ConfigMap"), key, adopted)
    assert "only remove its finalizer" in operator.patch(PODS, key, adopted)
    assert "finished" in operator.delete(JOBS, job.key)
    team.apply(foreign_pod("orphan", labels={UID_LABEL: "gone", "autostage.dev/job": "gone"}))
    assert operator.delete(PODS, (team.namespace, "orphan")) == ""


def test_it_updates_a_jobs_network_policy_but_cannot_disown_it(operator, team):
    team.apply(policy := network_policy(suspended(team, "isolated"), []))

    def update(**fields):
        item, path = changed(policy, **fields), POLICIES.path(*key_of(policy))
        return operator.ask(lambda client: client.request("PUT", path, item, DRY))

    assert update(spec__ingress=[]) == ""
    assert "one AutoParallelJob owns" in update(metadata__ownerReferences=None)


def test_it_removes_its_finalizer_anywhere_and_changes_nothing_else(operator, cluster):
    public, key, theirs = cluster.within("kube-public"), ("kube-public", "held"), "example.com/theirs"
    public.apply(foreign_pod("held", finalizers=[theirs, FINALIZER]))
    try:
        release = {"metadata": {"finalizers": [theirs]}}
        assert operator.patch(PODS, key, release) == ""
        assert operator.patch(PODS, key, {"metadata": {"finalizers": None}})
        assert operator.patch(PODS, key, release | {"spec": {"activeDeadlineSeconds": 1}})
        assert operator.patch(PODS, key, changed(release, metadata__annotations={"a": "b"}))
        public.kubectl("delete", "pod", "held", "--wait=false")
        public.wait(lambda: public.get("pods", "held")["metadata"]["finalizers"] == [theirs], "its release")
    finally:
        public.patch("pod", "held", {"metadata": {"finalizers": None}})
        public.kubectl("delete", "pod", "held", "--ignore-not-found")


def test_of_a_node_it_changes_one_annotation(operator, cluster):
    key = key_of(cluster.items("nodes")[0])
    assert operator.patch(NODES, key, {"metadata": {"annotations": {"autostage.dev/faults": "{}"}}}) == ""
    for patch in (
        {"metadata": {"annotations": {"autostage.dev/gpus": "{}"}}},
        {"metadata": {"labels": {"a": "b"}}},
        {"spec": {"unschedulable": True}},
    ):
        assert "only the annotation" in operator.patch(NODES, key, patch)


def test_events_and_claims(operator, team, job):
    def event(where, **subject):
        metadata = {"generateName": "event-", "namespace": where}
        return {"apiVersion": "v1", "kind": "Event", "metadata": metadata, "involvedObject": subject}

    assert operator.create(event(team.namespace, namespace=team.namespace, **job.reference)) == ""
    assert operator.create(event("default", kind="Node", name="any")) == ""
    assert "Events only" in operator.create(event(team.namespace, kind="Pod", namespace=team.namespace))
    team.need_sandbox()  # for its default claim
    spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "10Gi"}}}
    metadata = {"name": "autostage", "namespace": team.namespace}
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}
    assert operator.create(claim) == ""
    assert "only the empty claim" in operator.create(changed(claim, metadata__name="other"))
    assert "only the empty claim" in operator.create(changed(claim, spec__volumeName="database"))


def test_secrets_and_privileges_are_only_for_namespaces_that_have_a_job(operator, team, job):
    account(team, "trainer")
    wanting = suspended(team, "wanting", template=template(SECRET, serviceAccountName="trainer"))
    pod = children(wanting)["Pod"]
    # The API server takes up to 30 s to learn of the CRD that a policy has as its parameter.
    team.wait(lambda: operator.create(pod) == "", "the policy to see the job")
    made = call(operator.kubeconfig, lambda client: client.create(pod, dry_run=True))
    assert ELEVATED_LABEL in made["metadata"]["labels"]
    assert "its template names" in operator.create(changed(pod, spec__serviceAccountName="default"))

    with team.fresh_namespace("privileged") as jobless:
        account(jobless, job.prefix)
        plain = changed(children(job)["Pod"], metadata__namespace=jobless.namespace)
        for fields in (
            {"spec__serviceAccountName": "default"},
            {"spec__containers__0__envFrom": SECRET["envFrom"]},
            {"spec__containers__0__securityContext": {"privileged": True}},
            {"spec__volumes__1": {"name": "autostage-tmp", "hostPath": {"path": "/"}}},
            {"spec__volumes__1": {"name": "autostage-tmp", "secret": {"secretName": "any"}}},
            {"spec__hostPID": True},
        ):
            assert "no params found" in operator.create(changed(plain, **fields))
