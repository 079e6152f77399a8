"""The planner: (Graph, Topology, JobSpec) -> Plan. It touches neither Kubernetes nor tenant code.

Start at `planner.plan`. A plan is built up by choosing a `ParallelConfig` (`config`), the devices of its
stages (`mapping`) and the cuts of its model (`search`, `placers`). `candidates` puts those together, with
`costs` and `simulation` as the one judge, and `plan_builder` writes the winner out.
"""

from autostage.placement.errors import DoesNotFit
from autostage.placement.planner import plan

__all__ = ["DoesNotFit", "plan"]
