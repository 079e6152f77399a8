"""The clusters that tests share, the order of the tests, and the rules for skipping."""

from __future__ import annotations

import gc
import os
import signal
import subprocess
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import pytest

from tests import gpus

if TYPE_CHECKING:  # `make test-gpu` runs without the Kubernetes libraries that these import.
    from autostage.sandbox.binaries import Binaries
    from tests.cluster import Cluster

KIND_VARIABLE = "AUTOSTAGE_KIND_DIR"
"""Set by `make kind` to the folder with that cluster's kubeconfig and volumes."""

# Threads that spin while they wait take the cores from the other worker's tests.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Plans must not depend on what `autostage probe` once stored on this machine.
os.environ["AUTOSTAGE_LINKS"] = "none"
# cuDNN would round convolutions and recurrent layers to TF32, which hides small errors of ours.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
# A shell's background job ignores SIGINT, and so would every process that a test starts and interrupts.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

_LONGEST_FIRST = (
    "runtime.division.test_composed",
    "chaos.",
    "cluster",
    "gpu",
    "runtime.parallel.test_model_families",
    "install",
    "runtime.tracer.test_nothing_silent",
    "bare_cluster",
    "cli.test_commands",
    "runtime.",
    "scaling.",
    "report.",
    "placement.",
)
"""How the groups' names start. The short ones come last, so that the workers end together."""
_SANDBOXES = {"cluster": ExitStack(), "bare_cluster": ExitStack()}
"""By fixture. Even an idle control plane takes a part of a core, so each is stopped after its last test."""


def pytest_addoption(parser: pytest.Parser) -> None:
    # Not `-m "not slow"`, which a second -m would replace.
    parser.addoption("--without-slow", action="store_true", help="leave out the tests marked slow")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "xdist_group: is xdist's, which `make test-gpu` does not need")
    config.option.loadscopereorder = False  # xdist would start with the groups that have the most tests.


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Iterator[None]:
    """What collection imports lives for good, so the garbage collector need never walk through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    cases = Counter[str]()
    for item in items:
        if (quick := item.get_closest_marker("quick_cases")) and not item.get_closest_marker("slow"):
            cases[test := item.nodeid.partition("[")[0]] += 1
            if cases[test] > quick.args[0]:
                item.add_marker(pytest.mark.slow)
    if config.getoption("--without-slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    for item in items:
        if {"binaries", "cluster"} & _fixtures(item):
            item.add_marker(pytest.mark.cluster)
        if item.get_closest_marker("real_gpu"):
            item.add_marker(pytest.mark.gpu)
        item.add_marker(pytest.mark.xdist_group(_group(item)))
    items.sort(key=_turn)


def _fixtures(item: pytest.Item) -> set[str]:
    return set(getattr(item, "fixturenames", ()))


def _group(item: pytest.Item) -> str:
    """A group runs in order on one worker, which builds its costly fixtures once."""
    module = item.nodeid.partition(".py")[0].removeprefix("tests/").replace("/", ".")
    own = "install" if module.startswith("install.") else module
    if item.get_closest_marker("gpu"):  # They share the stand-in's fork server.
        own = "gpu"
    return next((name for name in _SANDBOXES if name in _fixtures(item)), own)


def _turn(item: pytest.Item) -> int:
    return [*map(_group(item).startswith, _LONGEST_FIRST), True].index(True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> Iterator[None]:
    yield
    if nextitem and nextitem.path != item.path:  # Else the module's fixtures still need theirs.
        later = item.session.items[item.session.items.index(item) + 1 :]
        for name in _SANDBOXES.keys() & _fixtures(item):
            if not any(name in _fixtures(other) for other in later):
                _SANDBOXES[name].close()


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("real_gpu") and not gpus.are_real():
        pytest.skip("needs a real GPU")


def _lacking(what: str) -> NoReturn:
    stop = pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip
    stop(what)


@pytest.fixture(autouse=True)
def _gpus(request: pytest.FixtureRequest) -> Iterator[None]:
    """Without real GPUs, each process that a `gpu` test starts has the stand-in."""
    with ExitStack() as stack:
        if request.node.get_closest_marker("gpu") and not gpus.are_real():
            stack.enter_context(request.getfixturevalue("stand_in").for_children())
        yield


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory: pytest.TempPathFactory) -> gpus.StandIn:
    try:
        return gpus.StandIn(tmp_path_factory.mktemp("stand-in") / "events.jsonl")
    except gpus.NoStandIn as error:
        _lacking(str(error))


@pytest.fixture(scope="session")
def binaries() -> Binaries:
    from autostage.sandbox.binaries import Unavailable, find_binaries

    try:
        return find_binaries()
    except Unavailable as error:
        _lacking(f"no control plane: {error}")


@pytest.fixture(scope="session")
def cluster(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    """A cluster with the chart installed and the operator ready."""
    from autostage.sandbox.lifecycle import running
    from tests.cluster import Cluster

    if kind := os.environ.get(KIND_VARIABLE):
        env = {**os.environ, "KUBECONFIG": str(Path(kind, "kubeconfig"))}
        subprocess.run(["kubectl", "get", "crd", "autoparalleljobs.autostage.dev"], env=env, check=True)
        yield Cluster(env, Path(kind, "volumes"))
        return
    request.getfixturevalue("binaries")
    with _SANDBOXES["cluster"] as stack:
        yield Cluster.of(stack.enter_context(running(tmp_path_factory.mktemp("cluster"))))


@pytest.fixture(scope="session")
def bare_cluster(binaries: Binaries, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    """A second sandbox, with neither the CRD nor the operator."""
    from autostage.sandbox.lifecycle import running
    from tests.cluster import Cluster

    with _SANDBOXES["bare_cluster"] as stack:
        yield Cluster.of(stack.enter_context(running(tmp_path_factory.mktemp("bare-cluster"), chart=False)))


@pytest.fixture
def namespace(cluster: Cluster) -> Iterator[Cluster]:
    """`cluster`, seen from a fresh namespace that enforces the restricted Pod Security level."""
    with cluster.fresh_namespace() as inside:
        yield inside
