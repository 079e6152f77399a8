"""A manifest on disk, made ready to trace, plan and train on this machine."""

import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from autostage import placement
from autostage.api.documents.assignment import Assignment
from autostage.api.documents.graph import Graph
from autostage.api.documents.plan import Plan
from autostage.api.documents.profile import Profile
from autostage.api.encoding.quantity import parse_quantity
from autostage.api.errors import UserError
from autostage.api.hardware.topology import Topology
from autostage.api.manifests.reading import Manifest, read_manifest
from autostage.api.resources.job import JobSpec
from autostage.cli.local.links import with_local_links
from autostage.cli.terminal.console import progress_console
from autostage.operator.core.template import check_template
from autostage.placement import jit
from autostage.runtime import local
from autostage.runtime.host.garbage import few_full_collections
from autostage.runtime.launcher import launcher
from autostage.runtime.profiling.request import ProfileRequest

_SHORT_TRACE_SECONDS = 4.0


@dataclass
class LocalJob:
    """A job from a manifest, which can be traced and planned on this machine."""

    assignment: Assignment
    profile: Profile | None = None
    """The op times behind the latest plan. The next plan reuses them if they are still valid."""
    graph: Graph | None = None
    """The latest trace."""
    links: str | None = None
    """The value of `--links`."""

    def this_machine(self) -> Topology:
        resources = self.assignment.spec.trainer.get("resources") or {}
        memory = (resources.get("requests") or {}).get("memory") or (resources.get("limits") or {}).get(
            "memory"
        )
        machine = local.this_machine(self.assignment.spec, int(parse_quantity(memory)) if memory else None)
        return with_local_links(machine, self.links)

    def trace(self) -> Graph:
        self._announce("Tracing")
        self.graph = graph = launcher.trace(self.assignment)
        return graph

    @few_full_collections()
    def plan(self, topology: Topology | None = None, *, measure: bool = False) -> Plan:
        """Plans for `topology`, or else for this machine.

        With `measure`, the ops are timed here, and those times hold for all devices of the same kind.
        """
        spec = self.assignment.spec
        if topology and not measure:
            with _loading_compiler_meanwhile():
                graph = self.trace()
            return placement.plan(graph, topology, spec)
        machine = self.this_machine()
        if not measure:
            return plan_for_this_machine(self.trace(), machine, spec)
        fewest = local.with_fewest_devices(machine, spec)
        self._announce("Tracing and timing")
        request = ProfileRequest(machine.nodes[0], self.profile, fewest=fewest.nodes[0] if fewest else None)
        graph, self.profile = local.trace_and_measure(self.assignment, request)
        self.graph = graph
        profiles = list(filter(None, [self.profile, self.profile and self.profile.on_more_cores]))
        if topology:
            return placement.plan(graph, topology, spec, profiles=profiles)
        return plan_for_this_machine(graph, machine, spec, profiles)

    def _announce(self, doing: str) -> None:
        progress_console.print(
            f"{doing} {self.assignment.spec.entrypoint} ...", markup=False, highlight=False
        )


@contextmanager
def _loading_compiler_meanwhile() -> Iterator[None]:
    """Uses the wait for a long trace, whose graph will be large enough for the planner's kernels."""
    loading = threading.Timer(_SHORT_TRACE_SECONDS, jit.load_compiler)
    loading.start()
    try:
        yield
    finally:
        loading.cancel()
        loading.join()


def plan_for_this_machine(
    graph: Graph, machine: Topology, spec: JobSpec, profiles: Sequence[Profile] = ()
) -> Plan:
    """Returns the faster of two plans: on all devices, and on the fewest with more cores each."""
    plan = placement.plan(graph, machine, spec, profiles=profiles)
    if fewest := local.with_fewest_devices(machine, spec):
        with suppress(UserError):  # The model may need more devices than the fewest.
            on_fewest = placement.plan(graph, fewest, spec, profiles=profiles)
            if on_fewest.measured == plan.measured and on_fewest.step_seconds < plan.step_seconds:
                return on_fewest
    return plan


@contextmanager
def open_job(path: Path, links: str | None = None) -> Iterator[LocalJob]:
    """Reads a manifest, checks it as the cluster would, and makes its code importable."""
    manifest = read_manifest(path)
    spec = manifest.job.spec
    check_template(spec)
    with _code_from_config_map(manifest) as unpacked:
        local.start(spec)
        code_dirs = [*unpacked, str(path.resolve().parent)]
        yield LocalJob(
            Assignment(name=manifest.job.metadata.name, spec=spec, code_dirs=code_dirs), links=links
        )


@contextmanager
def _code_from_config_map(manifest: Manifest) -> Iterator[list[str]]:
    """Unpacks the job's code into a folder, as in a pod, if its ConfigMap is in the same file."""
    code = manifest.job.spec.code
    if code is None or code.config_map not in manifest.config_maps:
        yield []
        return
    folder = Path(tempfile.mkdtemp(prefix="autostage-code-"))
    try:
        for name, text in manifest.config_maps[code.config_map].items():
            (folder / name).write_text(text, encoding="utf-8")
        for name, content in manifest.binary_files[code.config_map].items():
            (folder / name).write_bytes(content)
        yield [str(folder)]
    finally:
        shutil.rmtree(folder, ignore_errors=True)
