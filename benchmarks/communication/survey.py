"""What the planner knows of a network: who is in which rack, and what a probe measures."""

import subprocess
import sys
import tempfile

from autostage.api.documents.assignment import POD_IP_VARIABLE
from autostage.api.hardware.topology import AggregationPoint, Topology
from autostage.api.probe import PROBE_COMMAND, ProbeAssignment, ProbePod, ProbeResult
from autostage.api.resources.job import JobSpec
from autostage.placement.hardware.measured import with_probe
from autostage.runtime import local
from benchmarks.communication.network import Network


def topology_of(network: Network, spec: JobSpec) -> Topology:
    points = [AggregationPoint(name=host.name, switches=[str(host.rack)]) for host in network.points]
    (here,) = local.this_machine(spec).nodes
    if network.switches is None:
        return Topology(device_type="cpu", nodes=[here], aggregation_points=points)
    nodes = [
        here.model_copy(update={"name": host.name, "free_devices": 1, "switches": [str(host.rack)]})
        for host in network.workers
    ]
    return with_probe(Topology(device_type="cpu", nodes=nodes, aggregation_points=points), _probe(network))


def _probe(network: Network) -> ProbeResult:
    pods = [ProbePod(node=host.name, switches=[str(host.rack)]) for host in network.workers]
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(ProbeAssignment(pods=pods, rendezvous_host=network.workers[0].address).model_dump_json())
        file.flush()
        processes = [
            subprocess.Popen(
                [
                    *("ip", "netns", "exec", host.namespace, "env", f"{POD_IP_VARIABLE}={host.address}"),
                    *(f"GLOO_SOCKET_IFNAME={host.interface}", sys.executable, *PROBE_COMMAND[1:]),
                    *(file.name, "--pod", str(index)),
                ],
                stdout=subprocess.PIPE,
            )
            for index, host in enumerate(network.workers)
        ]
        printed = [process.communicate()[0] for process in processes]
    return ProbeResult.from_json(printed[0])
