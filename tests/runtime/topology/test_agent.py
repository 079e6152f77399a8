"""The agent as a process, against a stand-in for the API server that can fail on demand."""

import json
import os
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from autostage.api.hardware.gpus import GPUS_ANNOTATION, NodeGpus
from autostage.sandbox.pki import Authority
from tests.runtime.topology.boards import CROSSED_PAIRS, CUBE_MESH, printed

START = """
import pathlib, sys
sys.modules["torch"] = None  # The agent's image has none.
from autostage.runtime.host import api_server
from autostage.runtime.topology import agent
api_server.ACCOUNT = pathlib.Path(sys.argv.pop(1))
sys.exit(agent.main())
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        api = self.server
        with api.changed:
            api.requests += 1
            api.changed.notify_all()
            if api.failure == "garbage":
                self.wfile.write(b"not HTTP\r\n")
                return
            status = api.failure or (200 if self.headers["Authorization"] == f"Bearer {api.token}" else 401)
            if self.path.partition("?")[0] != "/api/v1/nodes/n1":
                status = 404
            if status == 200 and body:
                api.patches.append(json.loads(body))
                merged = api.annotations | api.patches[-1]["metadata"]["annotations"]
                api.annotations = {key: value for key, value in merged.items() if value is not None}
            answer = {"metadata": {"annotations": api.annotations}, "message": "try later"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_PATCH = do_GET

    def log_message(self, *_):
        pass


class Api(HTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        Authority(folder, "ca").issue("server", address="127.0.0.1")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(folder / "server.crt", folder / "server.key")
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.folder, self.changed, self.agents = folder, threading.Condition(), []
        self.annotations, self.patches, self.requests, self.failure = {"other": "kept"}, [], 0, None
        self.rotate("first")

    def rotate(self, token):
        self.token = token
        (self.folder / "next").write_text(token)
        (self.folder / "next").replace(self.folder / "token")

    def start_agent(self, *arguments):
        address = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(self.server_port)}
        command = [sys.executable, "-c", START, self.folder, "--interval", "0.01", *arguments]
        env = os.environ | address | {"NODE_NAME": "n1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.agents.append(subprocess.Popen(command, env=env, text=True, **pipes))
        return self.agents[-1]

    def settle(self):
        """Lets the agent go round a few times, and returns the links on the node."""
        with self.changed:
            enough = self.requests + 5
            assert self.changed.wait_for(lambda: self.requests >= enough, 60)
            text = self.annotations.get(GPUS_ANNOTATION)
        return text and NodeGpus.from_json(text).links


@pytest.fixture
def api(tmp_path):
    with Api(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        for agent in server.agents:
            agent.kill()
            agent.communicate()
        server.shutdown()


def stop(agent):
    agent.terminate()
    log = agent.communicate(timeout=60)[0]
    assert agent.returncode == 0 and "Traceback" not in log, log
    return log


def test_it_writes_only_changes_through_outages_and_new_tokens(api, driver):
    driver(CUBE_MESH)
    agent = api.start_agent()
    assert api.settle() == api.settle() == CUBE_MESH
    patch = {"metadata": {"annotations": {GPUS_ANNOTATION: api.annotations[GPUS_ANNOTATION]}}}
    assert api.patches == [patch]
    for api.failure in (503, "garbage"):
        api.annotations = {"other": "kept"}
        assert api.settle() is None
    api.rotate("second")
    api.failure = None
    assert api.settle() == CUBE_MESH
    assert api.patches == [patch, patch]
    assert stop(agent).count("503: Service Unavailable (try later)") == 1


def test_without_a_driver_it_removes_a_stale_record_and_says_so_once(api, driver):
    api.annotations[GPUS_ANNOTATION] = "stale"
    agent = api.start_agent()
    assert api.settle() is None
    assert (api.annotations, len(api.patches)) == ({"other": "kept"}, 1)
    assert stop(agent).count("Driver Not Loaded") == 1


def test_it_follows_a_saved_matrix(api, tmp_path):
    saved = tmp_path / "topo.txt"
    saved.write_text(printed(CUBE_MESH))
    api.start_agent("--from-file", saved)
    assert api.settle() == CUBE_MESH
    saved.write_text(printed(CROSSED_PAIRS))
    assert api.settle() == CROSSED_PAIRS
    saved.write_text(printed(CROSSED_PAIRS)[:90])
    assert api.settle() is None


def test_it_stops_while_the_driver_hangs(api, driver):
    driver(CUBE_MESH, mood="hung")
    agent = api.start_agent()
    assert agent.stdout.readline() == "hung\n"
    stop(agent)


def test_without_a_token_it_ends_with_the_cause(api, driver):
    (api.folder / "token").unlink()
    agent = api.start_agent()
    assert "ServiceAccount token" in agent.communicate(timeout=60)[0]
    assert agent.returncode == 1
