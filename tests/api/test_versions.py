"""One format version guards a job's documents, and what a release stored or admitted stays readable."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from autostage.api.bundled import bundled
from autostage.api.codegen.crd import definition
from autostage.api.documents.assignment import Assignment
from autostage.api.documents.graph import Graph, Op
from autostage.api.documents.plan import Plan
from autostage.api.encoding.packing import pack, unpack
from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec, Output
from autostage.api.resources.queue import QueueSpec, QueueStatus
from autostage.api.resources.status import JobStatus
from tests.api.test_crd import fields

RELEASED = "5320f13ccf3562949064d2205032658e0bdab6b6"
REMOVED_FROM_GRAPH = {
    "planVersions": [1],
    "reorderable": True,
    "branches": True,
    "exchanges": True,
    "batchStatistics": True,
}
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
    assert Graph.unpack(pack(json.dumps(json.loads(unpack(GRAPH.pack())) | REMOVED_FROM_GRAPH))) == GRAPH


def spec_fields(crd):
    return dict(fields(crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]))


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The released API package and CRDs, from git."""
    command = ["git", "archive", RELEASED, "api", "crds"]
    archive = subprocess.run(command, cwd=bundled("crds").parent, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "x"], cwd=folder, input=archive.stdout, check=True)
    return folder


def run_in_release(release, code, text=""):
    """Runs `code` with the released `autostage.api`, and returns the JSON that it prints."""
    environment = os.environ | {"PYTHONPATH": str(release / "api")}
    result = subprocess.run(
        [sys.executable, "-c", code], input=text, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def field_paths(schema):
    """Returns the path of every field in a model's JSON schema, whatever its classes are called."""

    def walk(part, path, within):
        if (name := part.get("$ref", "").rpartition("/")[2]) and name not in within:
            yield from walk(schema["$defs"][name], path, {*within, name})
        for inner in (*part.get("anyOf", ()), *filter(None, [part.get("items")])):
            yield from walk(inner, path, within)
        for field, inner in part.get("properties", {}).items():
            yield path + field
            yield from walk(inner, f"{path}{field}.", within)

    return set(walk(schema, "", set()))


def test_every_field_that_the_release_stored_is_still_read(release):
    code = """
import json
from autostage.api import assignment, graph, queue, status
models = graph.Graph, assignment.Assignment, status.JobStatus, queue.QueueSpec, queue.QueueStatus
print(json.dumps([model.model_json_schema() for model in models]))
"""
    models = Graph, Assignment, JobStatus, QueueSpec, QueueStatus
    dropped = set()
    for model, released in zip(models, run_in_release(release, code), strict=True):
        dropped |= field_paths(released) - field_paths(model.model_json_schema())
    assert dropped == set(REMOVED_FROM_GRAPH)


def test_the_released_image_reads_the_assignment_that_is_written_now(release):
    stored = (bundled("tests/runtime/stored/v2") / "assignment.json").read_text()
    assignment = Assignment.from_json(stored)
    assignment.spec.output = Output(claim_name="runs")
    code = """
import sys
from autostage.api.assignment import Assignment
print(Assignment.from_json(sys.stdin.read()).model_dump_json())
"""
    echoed = Assignment.model_validate(run_in_release(release, code, assignment.model_dump_json()))
    assert echoed.spec == assignment.spec
    assert [stage.actions for stage in echoed.plan.stages] == [s.actions for s in assignment.plan.stages]


def test_the_api_server_adds_no_field_that_the_released_operator_would_refuse(release):
    crd = yaml.safe_load((release / "crds/autostage.dev_autoparalleljobs.yaml").read_text())
    fields, released = spec_fields(definition()), set(spec_fields(crd))
    defaulted = {path for path, field in fields.items() if "default" in field}
    # A default inside a new section applies only to a job that has the section.
    in_new_sections = {path for path in defaulted if path.rpartition(".")[0] not in {"", *released}}
    assert defaulted - in_new_sections and defaulted - in_new_sections <= released


def test_an_assignment_keeps_all_of_the_spec_that_a_pod_reads():
    job = {"entrypoint": "a:b", "params": {"x": None}, "training": {"steps": 1, "globalBatchSize": 2}}
    spec = JobSpec.model_validate(job | {"queue": "team", "template": {"metadata": {}}})
    written = Assignment(name="job", spec=spec).model_dump_json()
    assert Assignment.from_json(written).spec == JobSpec.model_validate(job)
