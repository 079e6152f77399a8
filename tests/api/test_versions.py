"""One format version guards a job's documents, and what a release stored or admitted stays readable."""

import json
import subprocess

import pytest
import yaml

from autostage.api.bundled import bundled
from autostage.api.codegen.crd import definition
from autostage.api.documents.assignment import Assignment
from autostage.api.documents.graph import Graph, Op
from autostage.api.documents.plan import Plan
from autostage.api.encoding.packing import pack, unpack
from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from tests.api.test_crd import fields

RELEASED = "5320f13ccf3562949064d2205032658e0bdab6b6"
GRAPH = Graph(fingerprint="f", ops=[Op(name="x", kind="input")], parameters=[])


def test_a_graph_a_plan_and_an_assignment_have_one_version():
    assert (
        len({(kind.READS, kind.model_fields["version"].default) for kind in (Graph, Plan, Assignment)}) == 1
    )


@pytest.mark.parametrize(
    "read",
    [
        lambda: Graph.unpack(GRAPH.model_copy(update={"version": 7}).pack()),
        lambda: Assignment.from_json('{"version": 7}'),
    ],
    ids=["a newer image", "an older image"],
)
def test_another_version_is_refused_with_the_remedy(read):
    with pytest.raises(UserError, match=r"format version 7.*one release.*the job's image") as refused:
        read()
    assert refused.value.reason == "VersionMismatch"


def test_a_graph_with_fields_that_were_removed_opens():
    removed = {"planVersions": [1], "reorderable": True, "branches": True, "exchanges": True}
    assert Graph.unpack(pack(json.dumps(json.loads(unpack(GRAPH.pack())) | removed))) == GRAPH


def spec_fields(crd):
    return dict(fields(crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]))


@pytest.fixture(scope="module")
def released_fields():
    command = ["git", "show", f"{RELEASED}:crds/autostage.dev_autoparalleljobs.yaml"]
    shown = subprocess.run(command, cwd=bundled("crds").parent, capture_output=True)
    if shown.returncode:
        pytest.skip("needs the repository's history")
    return set(spec_fields(yaml.safe_load(shown.stdout)))


def test_the_api_server_adds_no_field_that_the_released_operator_would_refuse(released_fields):
    defaulted = {path for path, field in spec_fields(definition()).items() if "default" in field}
    assert defaulted and defaulted <= released_fields


def test_an_assignment_keeps_all_of_the_spec_that_a_pod_reads():
    job = {"entrypoint": "a:b", "params": {"x": None}, "training": {"steps": 1, "globalBatchSize": 2}}
    spec = JobSpec.model_validate(job | {"queue": "team", "template": {"metadata": {}}})
    written = Assignment(name="job", spec=spec).model_dump_json()
    assert Assignment.from_json(written).spec == JobSpec.model_validate(job)
