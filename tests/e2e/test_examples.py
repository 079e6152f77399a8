"""Every manifest under manifests/, and the YAML in the manual, passes the API server and our own readers."""

import importlib
import inspect
import json
import re
import runpy

import pytest
import yaml

from autostage.api.bundled import bundled
from autostage.api.manifests.helm_values import read_settings
from autostage.api.manifests.reading import read_manifest, read_nodes, validate_job
from autostage.api.manifests.yaml_files import read_objects
from autostage.api.resources.job import KIND, JobSpec
from autostage.operator.core.template import check_template
from tests.cluster import KIND_VOLUMES
from tests.operator.fixtures import manifest

ROOT = bundled("manifests").parent
KIND_CONFIG = ROOT / "manifests/kind.yaml"
FILES = sorted(
    path
    for path in (ROOT / "manifests").rglob("*")
    if path.suffix in (".yaml", ".yml", ".json") and path != KIND_CONFIG
)
JOB_FIELDS = {field.alias for field in JobSpec.model_fields.values()}
CHART_VALUES = yaml.safe_load(bundled("charts/autostage/values.yaml").read_text()).keys()


def holding(kind):
    files = [path for path in FILES if any(item.get("kind") == kind for item in read_objects(path))]
    return [pytest.param(path, id=str(path.relative_to(ROOT / "manifests"))) for path in files]


def dry_run(cluster, *sources, stdin=""):
    """How many objects the API server took."""
    flags = ["--dry-run=server", "--validate=strict", "-oname", *(f"--filename={one}" for one in sources)]
    return len(cluster.kubectl("create", *flags, stdin=stdin).split())


def test_the_api_server_accepts_every_example(namespace):
    assert dry_run(namespace, *FILES) == sum(len(read_objects(path)) for path in FILES) > 0


@pytest.mark.parametrize("path", holding(KIND))
def test_an_example_job_names_a_function_that_takes_its_params(path, tmp_path, monkeypatch):
    found = read_manifest(path)
    spec = found.job.spec
    check_template(spec)
    module, name = spec.entrypoint.split(":")
    source = path.with_name(f"{module}.py")
    if spec.code and source.name in found.config_maps.get(spec.code.config_map, ()):
        source = tmp_path / source.name
        source.write_text(found.config_maps[spec.code.config_map][source.name], encoding="utf-8")
    monkeypatch.syspath_prepend(source.parent)
    names = runpy.run_path(str(source)) if source.exists() else vars(importlib.import_module(module))
    inspect.signature(names[name]).bind(**spec.params)


def test_every_example_node_list_can_be_read():
    lists = [read_nodes(*case.values) for case in holding("Node")]
    assert lists and all(lists)


def test_kinds_workers_mount_the_folder_that_the_tests_claims_use():
    (config,) = read_objects(KIND_CONFIG)
    workers = [node for node in config["nodes"] if node["role"] == "worker"]
    assert [mount["containerPath"] for node in workers for mount in node["extraMounts"]] == [KIND_VOLUMES] * 2


def test_the_manuals_yaml_is_accepted(namespace, tmp_path):
    """A block is whole objects, a part of a job's spec, or values of the chart."""
    objects, values = [], []
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        for index, text in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text("utf-8"), re.DOTALL)):
            (path := tmp_path / f"{page.stem}-{index}.yaml").write_text(text, encoding="utf-8")
            for item in read_objects(path):
                if "kind" in item:
                    objects.append(item)
                elif item.keys() & JOB_FIELDS:
                    objects.append(manifest(path.stem.lower(), **item))
                else:
                    assert item.keys() <= CHART_VALUES, f"{page.name}: what is {text}"
                    read_settings([path])
                    values.append(path)
    for job in (item for item in objects if item["kind"] == KIND):
        check_template(validate_job(job).spec)
    assert dry_run(namespace, "-", stdin="\n".join(map(json.dumps, objects))) == len(objects) > 0
    for path in values:
        namespace.helm("template", bundled("charts/autostage"), "--values", path)
