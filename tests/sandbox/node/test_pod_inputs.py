"""What a container finds when it starts: variables, volumes, names and credentials."""

import sys
import uuid
from importlib.metadata import version
from pathlib import Path

from tests.cluster import Cluster
from tests.sandbox.pods import (
    await_end,
    await_log,
    await_ready,
    container,
    main_status,
    output,
    pod,
    python,
    status,
)


def test_variables(space: Cluster) -> None:
    space.config_map("settings", {"COLOUR": "red"})
    space.kubectl("create", "secret", "generic", "keys", "--from-literal=word=swordfish")
    env = [
        {"name": "WORD", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "word"}}},
        {"name": "UNSET", "valueFrom": {"configMapKeyRef": {"name": "absent", "key": "k", "optional": True}}},
        {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "APP", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['app']"}}},
        {"name": "MILLIS", "valueFrom": {"resourceFieldRef": {"resource": "requests.cpu", "divisor": "1m"}}},
        {"name": "MIXED", "value": "$(MY_COLOUR) $$(WORD) $(LATER)"},
        {"name": "LATER", "value": "late"},
    ]
    main = python(
        "import os, sys; print(*(os.environ.get(n) for n in sys.argv[2:]), sys.argv[1], sep='\\n')",
        args=["$(LATER)", "WORD", "UNSET", "IP", "APP", "MILLIS", "MIXED", "PYTEST_VERSION"],
        env=env,
        envFrom=[{"prefix": "MY_", "configMapRef": {"name": "settings"}}],
        resources={"requests": {"cpu": "0.25"}},
    )
    lines = output(space, pod("env", main))
    ip = status(space, "env")["podIP"]
    assert lines == ["swordfish", "None", ip, "env", "250", "red $(WORD) $(LATER)", "None", "late"]


def test_volumes_appear_at_their_paths_and_not_on_the_machine(space: Cluster) -> None:
    unique = f"autostage-{uuid.uuid4().hex}"
    space.config_map("files", {"a.txt": "alpha\n", "b.txt": "beta\n"})
    folder = space.claim("data")
    (folder / "given").write_text("given\n")
    name_file = {"path": "name", "fieldRef": {"fieldPath": "metadata.name"}}
    volumes = [
        {"name": "files", "configMap": {"name": "files"}},
        {"name": "data", "persistentVolumeClaim": {"claimName": "data"}},
        {"name": "shm", "emptyDir": {"medium": "Memory"}},
        {"name": "about", "downwardAPI": {"items": [name_file]}},
    ]
    mounts = [
        {"name": "files", "mountPath": f"/etc/{unique}/files"},
        {"name": "files", "mountPath": f"/usr/share/{unique}.txt", "subPath": "b.txt"},
        {"name": "data", "mountPath": f"/{unique}", "readOnly": True},
        {"name": "data", "mountPath": "/out", "subPath": "new/folder"},
        {"name": "shm", "mountPath": "/dev/shm"},
        {"name": "about", "mountPath": "/about"},
    ]
    script = f"""
        cat a.txt /usr/share/{unique}.txt /{unique}/given /dev/shm/note /about/name; echo
        echo made > /out/made
        for path in a.txt /{unique}/new /usr/lib/{unique} {sys.prefix}/{unique}; do
            touch "$path" 2>/dev/null || echo read-only
        done
    """
    first = container("echo shared > /dev/shm/note", "first", volumeMounts=mounts)
    main = container(script, volumeMounts=mounts, workingDir=f"/etc/{unique}/files")
    lines = output(space, pod("files", main, initContainers=[first], volumes=volumes))
    assert lines == ["alpha", "beta", "given", "shared", "files", *["read-only"] * 4]
    assert (folder / "new/folder/made").read_text() == "made\n"
    assert not any(
        Path(path).exists() for path in (f"/{unique}", f"/etc/{unique}", f"/usr/share/{unique}.txt")
    )


def test_the_environment_survives_volumes_mounted_above_it(space: Cluster, tmp_path: Path) -> None:
    (tmp_path / "beside").write_text("beside the sandbox")
    tops = sorted({"/tmp", str(Path(*Path(sys.prefix).parts[:2]))} - {"/usr"})
    code = f"""
import os, sys, autostage.api.resources.job
open('/tmp/scratch', 'w').close()
print(sys.prefix, open({str(tmp_path / "beside")!r}).read(), os.access('/', os.W_OK), sep='\\n')
"""
    main = python(
        code,
        volumeMounts=[{"name": f"v{i}", "mountPath": top} for i, top in enumerate(tops)],
        securityContext={"readOnlyRootFilesystem": True},
    )
    volumes = [{"name": f"v{i}", "emptyDir": {}} for i in range(len(tops))]
    assert output(space, pod("covered", main, volumes=volumes)) == [sys.prefix, "beside the sandbox", "False"]


def test_the_autostage_command_is_that_of_this_environment(space: Cluster) -> None:
    assert output(space, pod("cli", container("autostage --version"))) == [version("autostage")]


def test_a_pod_waits_for_what_it_refers_to(space: Cluster) -> None:
    main = container(
        "cat /late/file; echo $KEY",
        volumeMounts=[{"name": "late", "mountPath": "/late"}],
        envFrom=[{"configMapRef": {"name": "later"}}],
    )
    space.apply(pod("early", main, volumes=[{"name": "late", "configMap": {"name": "late"}}]))
    space.wait(lambda: 'configmaps "late" not found' in space.kubectl("events"), "a FailedMount event")
    space.config_map("late", {"file": "file\n"})
    space.wait(lambda: "CreateContainerConfigError" in str(main_status(space, "early")), "a config error")
    space.config_map("later", {"KEY": "value"})
    await_end(space, "early")
    assert space.logs("early").split() == ["file", "value"]


def test_names_follow_pods_and_services(space: Cluster) -> None:
    names = ["zero.gang", f"zero.gang.{space.namespace}.svc", f"gang.{space.namespace}.svc.cluster.local"]
    code = f"""
import socket, time
print(socket.gethostname(), socket.gethostbyname(socket.gethostname()))
while 'zero.gang' not in open('/etc/hosts').read():
    time.sleep(0.1)
print(*map(socket.gethostbyname, {names}))
"""
    space.apply(pod("early", python(code)))
    await_log(space, "early", "early")
    space.apply(pod("peer", container("sleep 600"), hostname="zero", subdomain="gang"))
    peer = await_ready(space, "peer")["podIP"]
    assert status(space, "early")["phase"] == "Running", "a subdomain resolves only with its Service"
    service = {"clusterIP": "None", "selector": {"app": "peer"}}
    space.apply({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "gang"}, "spec": service})
    own = await_end(space, "early")["podIP"]
    assert own != peer
    assert space.logs("early").split() == ["early", own, peer, peer, peer]


def test_a_token_gives_the_rights_of_the_service_account(space: Cluster) -> None:
    space.kubectl("create", "serviceaccount", "reader")
    space.kubectl("create", "role", "reader", "--verb=list", "--resource=pods")
    space.kubectl(
        "create", "rolebinding", "reader", "--role=reader", f"--serviceaccount={space.namespace}:reader"
    )
    code = """
import http.client, os, pathlib, ssl
account = pathlib.Path('/var/run/secrets/kubernetes.io/serviceaccount')
for plural in ('pods', 'secrets'):
    api = http.client.HTTPSConnection(
        os.environ['KUBERNETES_SERVICE_HOST'], int(os.environ['KUBERNETES_SERVICE_PORT']),
        context=ssl.create_default_context(cafile=account / 'ca.crt'))
    api.request('GET', f"/api/v1/namespaces/{(account / 'namespace').read_text()}/{plural}",
        headers={'Authorization': 'Bearer ' + (account / 'token').read_text()})
    print(api.getresponse().status)
"""
    assert output(space, pod("client", python(code), serviceAccountName="reader")) == ["200", "403"]
