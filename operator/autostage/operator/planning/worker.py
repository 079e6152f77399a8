"""The planner process: one `PlanRequest` a line on stdin, one `PlanResponse` a line on stdout.

A tenant's graph is unpacked and searched only here, where it can be killed. It ends with its stdin,
and so with the operator.
"""

import logging
import os
import resource
import sys
from functools import lru_cache

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.graph import Graph
from autostage.api.errors import UserError
from autostage.api.hardware.cuda_build import CudaBuild
from autostage.operator.planning.process import MORE_MEMORY, PlanRequest, PlanResponse
from autostage.operator.specs.grace import checkpoint_bytes
from autostage.placement import DoesNotFit
from autostage.placement.candidates.problem import Problem
from autostage.placement.corrections import memory_share, paced, paces_from, with_headroom
from autostage.placement.planner import plan_validated

logger = logging.getLogger(__name__)

_unpacked = lru_cache(maxsize=1)(Graph.unpack)


def answer(request: PlanRequest) -> PlanResponse:
    """Plans one request. Every failure becomes a response, so that the process goes on."""
    try:
        graph = _unpacked(request.packed_graph)
        if request.build_only:
            build = CudaBuild(version=graph.cuda_version, architectures=graph.cuda_architectures)
            return PlanResponse(build=None if build == CudaBuild() else build)
        precision, reply = request.spec.training.precision, _measured_paces(graph, request)
        topology = with_headroom(request.topology, request.corrections, precision)
        graph = paced(graph, reply.paces or request.corrections.paces)
        reply.plan = found = plan_validated(graph, topology, request.spec, request.search_seconds)
        reply.memory_share = memory_share(found, request.topology, precision)
        reply.checkpoint_bytes = checkpoint_bytes(graph)
        return reply
    except UserError as error:
        return PlanResponse(
            reason=error.reason, message=error.message, final=not isinstance(error, DoesNotFit)
        )
    except MemoryError:
        return PlanResponse(
            reason="PlannerFailed", message=f"the planner ran out of memory; {MORE_MEMORY}", final=True
        )
    except Exception as error:
        logger.exception("The planner failed")
        message = f"the planner failed with {error!r:.300}; the operator's log has the traceback"
        return PlanResponse(reason="PlannerFailed", message=message, final=True)


def _measured_paces(graph: Graph, request: PlanRequest) -> PlanResponse:
    """Returns the paces that the measured stage times imply, and the running plan's step time under them."""
    if request.measured is None:
        return PlanResponse()
    present, precision = (
        Assignment.from_json(request.measured.assignment).plan,
        request.spec.training.precision,
    )
    assert present
    problem = Problem(graph, request.topology, precision)
    paces = paces_from(problem, present, request.measured.stage_seconds, precision)
    seconds = Problem(paced(graph, paces), request.topology, precision).split_of(present).step_seconds
    return PlanResponse(paces=paces, present_step_seconds=seconds)


def main() -> None:
    # Without a limit of its own, one graph could have the whole container killed.
    if limit_bytes := int(sys.argv[1]) * 2**20:
        resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, limit_bytes))
    # A library that prints must not end up in the answers.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8") as answers:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        for line in sys.stdin.buffer:
            print(answer(PlanRequest.model_validate_json(line)).model_dump_json(), file=answers, flush=True)


if __name__ == "__main__":
    main()
