"""How pods start, restart, end and are deleted."""

import datetime
import subprocess
import urllib.request

from tests.cluster import Cluster
from tests.sandbox.pods import await_end, await_log, await_ready, container, main_status, pod, python, status

SHARED = {"volumeMounts": [{"name": "shared", "mountPath": "/shared"}]}


def test_exit_codes_and_termination_messages(space: Cluster) -> None:
    space.apply(
        pod(
            "ends",
            container("echo noise; printf said > /dev/termination-log; exit 3", "a-message"),
            container(
                "printf 'last words'; exit 4", "b-logs", terminationMessagePolicy="FallbackToLogsOnError"
            ),
            container("echo quiet; kill -9 $$$$", "c-killed"),
            container("sleep 600 & exit 0", "d-orphan"),
            {"name": "e-absent", "image": "ignored", "command": ["no-such-program"]},
        )
    )
    ended = await_end(space, "ends")
    *states, absent = [entry["state"]["terminated"] for entry in ended["containerStatuses"]]
    assert ended["phase"] == "Failed"
    assert [(s["exitCode"], s.get("message")) for s in states] == [
        (3, "said"),
        (4, "last words\n"),
        (137, None),
        (0, None),
    ]
    assert absent["reason"] == "StartError" and "no-such-program" in absent["message"]


def test_a_failed_init_container_keeps_the_others_from_starting(space: Cluster) -> None:
    space.apply(pod("blocked", container("true"), initContainers=[container("exit 2", "first")]))
    ended = await_end(space, "blocked")
    assert ended["phase"] == "Failed"
    assert ended["containerStatuses"][0]["state"] == {"waiting": {"reason": "PodInitializing"}}
    assert "waiting to start" in space.run("kubectl", "logs", "blocked", check=False).stderr


def test_a_native_sidecar_starts_first_and_stops_last(space: Cluster) -> None:
    folder = space.claim("shared")
    sidecar = container(
        "trap 'echo sidecar stops >> /shared/order; exit 1' TERM; sleep 0.5; echo sidecar >> /shared/order; "
        "sleep 600 & wait",
        "sidecar",
        restartPolicy="Always",
        startupProbe={"exec": {"command": ["test", "-f", "/shared/order"]}},
        **SHARED,
    )
    volumes = [{"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}}]
    main = container("echo main >> /shared/order", **SHARED)
    space.apply(pod("pair", main, initContainers=[sidecar], volumes=volumes))
    assert await_end(space, "pair")["phase"] == "Succeeded"
    assert (folder / "order").read_text().splitlines() == ["sidecar", "main", "sidecar stops"]


def test_a_plain_sidecar_keeps_the_pod_running(space: Cluster) -> None:
    space.apply(pod("pair", container("true"), {"name": "proxy", "image": "ignored"}))
    space.wait(lambda: "terminated" in main_status(space, "pair")["state"], "the main container to end")
    assert status(space, "pair")["phase"] == "Running"


def test_on_failure_restarts_until_success(space: Cluster) -> None:
    main = container(
        "test -f /shared/tried || { touch /shared/tried; echo first; exit 1; }; echo second", **SHARED
    )
    space.apply(pod("again", main, restartPolicy="OnFailure", volumes=[{"name": "shared", "emptyDir": {}}]))
    assert await_end(space, "again")["phase"] == "Succeeded"
    entry = main_status(space, "again")
    assert (entry["restartCount"], entry["lastState"]["terminated"]["exitCode"]) == (1, 1)
    assert (space.logs("again", "--previous"), space.logs("again")) == ("first\n", "second\n")


def test_probes_follow_a_server_on_the_pod_ip(space: Cluster) -> None:
    folder = space.claim("shared")
    (folder / "alive").touch()

    def probe(path: str) -> dict[str, object]:
        return {
            "httpGet": {"path": path, "port": "web"},
            "periodSeconds": 1,
            "failureThreshold": 1,
            "timeoutSeconds": 20,
        }

    server = container(
        'exec python -m http.server 8000 --bind "$(hostname)" --directory /shared',
        ports=[{"name": "web", "containerPort": 8000}],
        startupProbe={"tcpSocket": {"port": 8000}},
        readinessProbe=probe("/ready"),
        livenessProbe=probe("/alive"),
        **SHARED,
    )
    volumes = [{"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}}]
    space.apply(pod("web", server, restartPolicy="Always", volumes=volumes))
    space.wait(lambda: "Readiness probe failed" in space.kubectl("events"), "a failed readiness probe")
    assert not main_status(space, "web")["ready"]
    (folder / "ready").write_text("yes")
    ip = await_ready(space, "web")["podIP"]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{ip}:8000/ready"
    ) as reply:
        assert reply.read() == b"yes"
    (folder / "alive").unlink()
    space.wait(lambda: main_status(space, "web")["restartCount"], "a restart")


def test_deletion_signals_only_the_main_process_then_kills_after_the_grace_period(space: Cluster) -> None:
    code = """
import signal, subprocess, time
child = subprocess.Popen(['sleep', '600'])
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), print('child:', child.poll())))
print('waiting')
time.sleep(600)
"""
    manifest = pod("stubborn", python(code), terminationGracePeriodSeconds=3)
    manifest["metadata"]["finalizers"] = ["example.com/keep"]
    space.apply(manifest)
    await_log(space, "stubborn", "waiting")
    command = ["kubectl", "logs", "--follow", "stubborn", "--namespace", space.namespace]
    with subprocess.Popen(command, env=space.env, stdout=subprocess.PIPE, text=True) as follower:
        assert follower.stdout and follower.stdout.readline() == "waiting\n"
        deleted = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
        space.kubectl("delete", "pod", "stubborn", "--wait=false")
        assert follower.stdout.read() == "child: None\n"
    ended = await_end(space, "stubborn")["containerStatuses"][0]["state"]["terminated"]
    assert ended["exitCode"] == 137
    assert (datetime.datetime.fromisoformat(ended["finishedAt"]) - deleted).total_seconds() >= 3
    space.patch("pod", "stubborn", {"metadata": {"finalizers": None}})
    space.wait(lambda: not space.get("pod", "stubborn"), "the pod to go")


def test_a_deadline_and_log_options(space: Cluster) -> None:
    space.apply(pod("late", container("seq 5; sleep 600"), activeDeadlineSeconds=6))
    assert await_end(space, "late")["reason"] == "DeadlineExceeded"
    assert space.logs("late", "--tail=2") == "4\n5\n"
    assert space.logs("late", "--limit-bytes=4") == "1\n2\n"
    assert space.logs("late", "--since=1s") == ""
    time, text = space.logs("late", "--tail=1", "--timestamps").split()
    assert datetime.datetime.fromisoformat(time).tzinfo and text == "5"


def test_an_unpullable_image_waits_and_can_be_deleted(space: Cluster) -> None:
    space.apply(pod("unpulled", container("true", image="registry.invalid/trainer:1")))
    space.wait(lambda: "ImagePullBackOff" in str(main_status(space, "unpulled")), "the pull to fail")
    assert status(space, "unpulled")["phase"] == "Pending"
    space.kubectl("delete", "pod", "unpulled", "--timeout=20s")
