import json

import pytest
import yaml

from autostage.api.errors import UserError
from autostage.api.manifests.reading import read_manifest, read_nodes
from autostage.api.manifests.yaml_files import read_objects

JOB = """\
apiVersion: autostage.dev/v1alpha1
kind: AutoParallelJob
metadata: {name: gpt}
spec:
  entrypoint: train:job
  params: {lr: 3e-4, text: café}
  training: {steps: 10, globalBatchSize: 32}
  devices: {type: cpu, min: 2}
"""
CODE = """\
apiVersion: v1
kind: ConfigMap
metadata: {name: code}
data:
  train.py: |
    import torch
binaryData: {table.bin: AP8=}
"""
FULL_WIDTH_KIND = "".join(chr(ord(letter) + 0xFEE0) for letter in "ConfigMap")
QUEUE = "apiVersion: autostage.dev/v1alpha1\nkind: AutoParallelQueue\nmetadata: {name: team}\n"
NODE = {"kind": "Node", "metadata": {"name": "a"}, "status": {"allocatable": {"cpu": "8", "memory": "1Gi"}}}
POD = {"kind": "Pod", "metadata": {"name": "p"}, "spec": {"nodeName": "a", "containers": [{"name": "c"}]}}
SCALARS = {
    "3e-4": 0.0003,
    "3E-4": 0.0003,
    "+5.e-5": 0.00005,
    "'3e-4'": "3e-4",
    "3e": "3e",
    "1E3": 1000,
    "1.0": 1,
    "-.5": -0.5,
    "1e30": 1e30,
    "1_000": 1000,
    "010": 8,
    "0o10": 8,
    "09": 9,
    "0x1F": 31,
    "2026-01-01": "2026-01-01",
    "1:30": "1:30",
    "1.2.3": "1.2.3",
    "'1.0'": "1.0",
    "!!str 5": "5",
    "=": "=",
    "no": False,
    "y": True,
    "On": True,
    "None": "None",
    "~": None,
    "{<<: {a: 1, b: 2}, b: 3}": {"a": 1, "b": 3},
    "{1: a}": {"1": "a"},
}
SCALAR_JOB = JOB.replace("{lr: 3e-4, text: café}", f"{{values: [{', '.join(SCALARS)}]}}")


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        path = tmp_path / "file.yaml"
        path.write_bytes(text.encode(encoding))
        return path

    return save


def test_scalars(saved):
    assert repr(read_manifest(saved(SCALAR_JOB)).job.spec.params["values"]) == repr(list(SCALARS.values()))


def test_scalars_are_read_as_the_cluster_gets_them_from_kubectl(saved, cluster):
    path = saved(SCALAR_JOB)
    printed = cluster.kubectl("create", "--dry-run=server", "-f", path, "-o", "json")
    assert repr(json.loads(printed)["spec"]["params"]) == repr(read_manifest(path).job.spec.params)


@pytest.mark.parametrize(("key", "becomes"), [("n", "false"), ("0.50", "0.5"), ("010", "8")])
def test_a_key_that_kubectl_would_change_gets_a_warning(saved, caplog, key, becomes):
    assert read_manifest(saved(JOB.replace("lr:", f"{key}:"))).job.spec.params[key] == 0.0003
    assert f"line 6: kubectl turns the key {key} into {becomes};" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["documents", "list", "json"])
def test_a_job_with_its_code(saved, encoding, form):
    items = {"kind": "List", "items": list(yaml.safe_load_all(f"{CODE}---\n{JOB}".replace("3e-4", "0.0003")))}
    text = {
        "documents": f"---\n{CODE}---\n# nothing\n---\n{JOB}---\n{QUEUE}---\nkind: PersistentVolumeClaim\n",
        "list": yaml.safe_dump(items),
        "json": json.dumps(items, indent="\t", ensure_ascii=False),
    }[form]
    manifest = read_manifest(saved(text.replace("\n", "\r\n"), encoding))
    assert manifest.job.spec.params == {"lr": 0.0003, "text": "café"}
    assert manifest.config_maps == {"code": {"train.py": "import torch\n"}}
    assert manifest.binary_files == {"code": {"table.bin": b"\x00\xff"}}


def trainer(fields):
    return f"{JOB}  template: {{spec: {{containers: [{{name: trainer, {fields}}}]}}}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB.replace("steps", "stpes"), "spec.training.stpes: unknown field; did you mean steps?"),
        (JOB.replace("globalBatchSize", "global_batch_size"), "did you mean globalBatchSize?"),
        (JOB + "  stages: 2", "spec.stages: unknown field; did you mean spec.parallelism.stages?"),
        (
            JOB.replace("min", "count"),
            "spec.devices.count: unknown field; the fields here are type, min, max",
        ),
        (JOB.replace("steps: 10, ", ""), "training.steps is missing; set it, or set training.epochs"),
        (JOB.replace("10", "'10'"), 'steps: must be a whole number, not "10"; write plain digits'),
        (JOB.replace("10", "0"), "steps: must be greater than or equal to 1, not 0"),
        (JOB.replace("cpu", "CPU"), 'spec.devices.type: "CPU" is not allowed; did you mean cpu?'),
        (JOB.replace("cpu", "tpu"), 'spec.devices.type: "tpu" is not allowed; use gpu or cpu'),
        (JOB.replace("AutoParallelJob", "AutoparallelJob"), "did you mean AutoParallelJob?"),
        (JOB.replace("train:job", "train.py"), "not of the form module:function"),
        (JOB.replace("gpt", "My_Job"), 'metadata.name: "My_Job" is not a valid name'),
        (JOB.replace("gpt", "a" * 64), "has 64 characters; shorten it to 63"),
        (JOB + "  parallelism: {replicas: 3}", "32 does not divide into 3 replicas; use 30 or 33"),
        (JOB + "  devices: {}", "line 9: devices is set twice"),
        ('{"kind": "A",\n"kind": "B"}', "line 2: kind is set twice"),
        (JOB.replace("3e-4", ".inf"), "line 6: .inf is not a number that JSON can hold"),
        (JOB.replace("3e-4", "{{ lr }}"), "line 6: a key must be plain text"),
        (JOB.replace("3e-4", "&a [*a]"), "line 6: "),
        (JOB.replace("3e-4", "!!python/name:os.getcwd ''"), "line 6: "),
        (JOB.replace("3e-4", "!!set {a}"), "line 6: "),
        (JOB.replace("3e-4", "!!int [1]"), "line 6: "),
        (JOB.replace("  params", "\tparams"), "line 6: not valid YAML"),
        (JOB + "  template: {containers: []}", "did you mean spec.template.spec.containers?"),
        (JOB + "  template: {spec: {containers: {name: trainer}}}", "spec.containers: must be a list"),
        (trainer("env: [{name: A, value: 1}]"), "containers[0].env[0].value: must be text, not 1; put it in"),
        (trainer("resources: {limits: {memory: 8GB}}"), "limits.memory: '8GB' is not a quantity"),
        (trainer("resources: {limit: {}}"), "did you mean limits?"),
        (f"{JOB}---\n{CODE.replace('train.py', '../train.py')}", "is not a file name"),
        (f"{JOB}---\n{CODE.replace('ConfigMap', 'Configmap')}", 'code has the kind "Configmap"; write'),
        (f"{JOB}---\n{CODE.replace('ConfigMap', FULL_WIDTH_KIND)}", "write `kind: ConfigMap`"),
        (f"```yaml\n{JOB}```", "remove the Markdown fence in line 1"),
        (JOB.replace("apiVersion: ", "apiVersion:\xa0"), "line 1 has a no-break space"),
        (f"// mine\n{JOB}", "line 1 is a comment"),
        (f"{JOB}---\n{JOB}", "holds 2 AutoParallelJobs"),
        (CODE, "holds no AutoParallelJob, only ConfigMap"),
        (QUEUE, "holds no AutoParallelJob, only AutoParallelQueue"),
        ("", "holds no AutoParallelJob"),
        ("import torch", "something other than Kubernetes objects"),
        ("\x00\x01\x02", "not a text file"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_gets_one_line_that_names_the_file(saved, text, message):
    path = saved(text)
    with pytest.raises(UserError) as refusal:
        read_manifest(path)
    (line,) = refusal.value.message.splitlines()
    assert line.startswith(str(path)) and message in line


def test_a_missing_file(tmp_path):
    with pytest.raises(UserError, match="cannot be read: No such file"):
        read_manifest(tmp_path / "absent.yaml")


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
def test_node_lists(saved, dump):
    assert read_nodes(saved(dump({"kind": "List", "items": [NODE, POD]}))) == ([NODE], [POD])
    others = [{"kind": "CSINode", "spec": {"drivers": []}}, {"kind": "Deployment", "spec": {"template": POD}}]
    assert read_nodes(saved(dump({"kind": "List", "items": [NODE, *others]}))) == ([NODE], [])
    assert read_nodes(saved(dump(NODE))) == ([NODE], [])
    bare = {key: value for key, value in NODE.items() if key != "kind"}
    assert read_nodes(saved(dump({"kind": "NodeList", "items": [bare]}))) == ([NODE], [])


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([POD], "holds no Node, only Pod"),
        ([NODE, NODE | {"kind": "node"}], 'Node a has the kind "node"; write `kind: Node`'),
        ([NODE, POD | {"kind": None}], "Pod p has no kind"),
        ([NODE, NODE], "Node a is listed 2 times"),
        (
            [NODE | {"status": {"allocatable": {"cpu": "many"}}}],
            "Node a: status.allocatable.cpu: 'many' is not",
        ),
        ([NODE | {"metadata": {"name": "a", "labels": {"gpus": 8}}}], "labels.gpus: must be text"),
    ],
)
def test_a_bad_node_list(saved, items, message):
    with pytest.raises(UserError, match=message):
        read_nodes(saved(json.dumps({"kind": "List", "items": items})))


def test_pods_in_a_list_with_a_misspelt_kind_are_not_skipped(saved):
    documents = NODE, {"kind": "Podlist", "items": [POD]}
    with pytest.raises(UserError, match='has the kind "Podlist"; write `kind: List`'):
        read_nodes(saved("\n---\n".join(map(json.dumps, documents))))


@pytest.mark.parametrize(
    ("name", "message"),
    [("Code", 'ConfigMap Code: metadata.name: "Code" is not a valid name'), ("", "ConfigMap without a name")],
)
def test_a_config_map_needs_a_name_that_the_cluster_takes(tmp_path, name, message):
    path = tmp_path / "job.yaml"
    path.write_text(f"{JOB}---\n{CODE.replace('name: code', f'name: {name}')}", encoding="utf-8")
    with pytest.raises(UserError, match=message):
        read_manifest(path)


def nested_aliases(levels, first="[x, x]"):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(levels))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (nested_aliases(60), "too many values"),
        (nested_aliases(12, first="x" * 10_000), "too many values"),
        ("---\n".join([nested_aliases(13)] * 50), "too many values"),
        ("a: &a [*a]", "inside its own anchor"),
    ],
    ids=["nested", "long text", "many documents", "a loop"],
)
def test_aliases_may_not_blow_a_file_up(saved, text, words):
    with pytest.raises(UserError, match=rf"line \d+: .*{words}"):
        read_objects(saved(text))


def test_many_nodes_may_share_one_anchor(saved):
    shared = {f"key{number}": number for number in range(30)}
    items = [{"metadata": {"name": f"n{number}"}, "status": shared} for number in range(3000)]
    assert (
        len(read_objects(saved(yaml.dump({"kind": "NodeList", "items": items}, Dumper=yaml.CDumper)))) == 3000
    )
