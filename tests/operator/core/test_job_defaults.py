"""The chart's defaults for all jobs, and what is left to a job that has no place for its model."""

import pytest

from autostage.api.errors import UserError
from autostage.api.manifests.helm_values import with_default_template
from autostage.api.manifests.job_defaults import JobDefaults, merged
from autostage.api.resources.status import OutputPlace
from autostage.operator.core.job import Job
from autostage.operator.core.settings import Settings
from autostage.operator.kube.client import JOBS
from autostage.operator.nodes.inventory import topology_for
from tests.operator.fixtures import job_of, node, template

DEFAULT = JobDefaults.model_validate({"output": {"claimName": "shared"}})
A4 = ("A100", 4)


@pytest.mark.parametrize(
    ("output", "place"),
    [
        (None, ("shared", "team/job")),
        ({"onChange": "Restart"}, ("shared", "team/job")),
        ({"path": "a//b/"}, ("shared", "team/a/b")),
        ({"claimName": "mine"}, ("mine", "job")),
        ({"claimName": "mine", "path": "./"}, ("mine", ".")),
        ({"discard": True}, None),
    ],
)
def test_where_the_output_goes(output, place):
    kept = Job(job_of(output=output).raw, DEFAULT).spec.output
    assert (kept and (kept.claim_name, kept.path)) == place


def test_a_job_without_a_place_waits_for_a_default_and_then_keeps_the_one_that_it_got(miniature):
    world = miniature(A4)
    world.submit("a/job", 1, output=None)
    assert (world.reason("a/job"), len(world.objects)) == ("NoOutput", 2)
    assert "`output: {discard: true}`" in world.job("a/job").status.message
    for claim in ("shared", "another"):
        defaults = JobDefaults.model_validate({"output": {"claimName": claim}})
        world.settings = world.settings.model_copy(update={"job_defaults": defaults})
        world.restart()
        world.settle()
        place = world.job("a/job").status.applied.output
        assert (world.sizes(), place.claim_name, place.path) == ({"job": 1}, "shared", "a/job")


@pytest.mark.parametrize(
    ("attempt", "defaults", "place"),
    [
        (1, DEFAULT, None),
        (0, JobDefaults(), None),
        (0, DEFAULT, OutputPlace(claim_name="shared", path="team/job")),
    ],
)
def test_a_job_that_an_earlier_release_took_without_output_goes_on(attempt, defaults, place):
    applied = Job(
        job_of(output=None).raw | {"status": {"phase": "Waiting", "attempt": attempt}}, defaults
    ).applied
    assert (applied.output, applied.discards_output) == (place, None if place else True)


def test_the_jobs_template_is_laid_over_the_default():
    spot, own = {"key": "spot", "operator": "Exists"}, {"key": "mine", "operator": "Exists"}
    proxy, secret = {"name": "PROXY", "value": "p"}, {"name": "TOKEN", "valueFrom": {"secretKeyRef": {}}}
    default = template(
        {"env": [proxy, secret], "image": "a"}, tolerations=[spot], nodeSelector={"x": "1", "y": "1"}
    )
    token = {"name": "TOKEN", "value": "t"}
    job = template({"env": [token]}, {"name": "side"}, tolerations=[own], nodeSelector={"y": "2"})
    assert merged(default, job) == template(
        {"env": [proxy, token], "image": "a"},
        {"name": "side"},
        tolerations=[spot, own],
        nodeSelector={"x": "1", "y": "2"},
    )


def test_the_defaults_reach_the_pods_and_the_end_of_a_job(miniature):
    defaults = {"template": template(nodeSelector={"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB"})}
    world = miniature(("H100", 4), A4, job_defaults=defaults | {"ttlSecondsAfterFinished": 100})
    world.submit("a/usual", 1, seconds=5)
    world.submit("a/own", 1, seconds=5, ttlSecondsAfterFinished=1000)
    assert {node for _, node, _ in world.pods()} == {"n1"}
    world.advance(200, ticks=4)
    assert [key for kind, key in world.objects if kind == JOBS] == [("a", "own")]


def test_a_mistyped_default_is_named():
    given = {
        "AUTOSTAGE_RUNTIME_IMAGE": "r",
        "AUTOSTAGE_JOB_DEFAULTS": '{"template": {"spec": {"volumes": {}}}}',
    }
    with pytest.raises(UserError, match=r"jobDefaults: template\.spec\.volumes: must be a list"):
        Settings.from_environment(given)


def test_a_job_of_an_earlier_release_keeps_its_place_while_it_is_traced_again(miniature):
    world = miniature(("A100", 8), min_run_seconds=0)
    world.submit("a/blocker", 4, output={"discard": True})
    world.submit("a/old", 4, 8)
    raw = world.job("a/old").raw
    world.put(raw | {"status": {key: value for key, value in raw["status"].items() if key != "applied"}})
    world.restart()
    world.advance(40)
    world.delete("a/blocker")
    while world.job("a/old").status.phase == "Running":
        world.advance(5)
    world.submit("a/newer", 8)
    world.advance(30, ticks=6)
    assert list(world.sizes()) == ["old"]


def test_a_queue_admits_resource_claims_only_if_it_says_so(miniature):
    world = miniature(A4)
    world.queue("a")
    world.submit("a/job", 1, template=template(resourceClaims=[{"name": "imex"}]))
    assert "allowResourceClaims" in world.job("a/job").status.message
    world.queue("a", allowResourceClaims=True)
    world.advance(5)
    assert world.sizes() == {"job": 1}


def test_a_default_that_would_fail_jobs_keeps_the_operator_from_starting():
    defaults = '{"template": {"spec": {"automountServiceAccountToken": false}}}'
    with pytest.raises(UserError, match=r"jobDefaults\.template\.spec\.automountServiceAccountToken"):
        Settings.from_environment({"AUTOSTAGE_RUNTIME_IMAGE": "r", "AUTOSTAGE_JOB_DEFAULTS": defaults})


def test_planning_from_a_values_file_takes_its_default_template(tmp_path):
    (path := tmp_path / "values.yaml").write_text(
        "jobDefaults: {template: {spec: {nodeSelector: {pool: a}}}}"
    )
    spec = with_default_template(job_of().spec, [path])
    nodes = [node(name, 1, labels={"pool": name}) for name in "ab"]
    assert [one.name for one in topology_for(spec, nodes, []).nodes] == ["a"]
