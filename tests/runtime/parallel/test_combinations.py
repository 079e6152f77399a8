"""Drawn combinations of techniques match plain PyTorch, and each resumes the checkpoint of the one before."""

import random
from functools import cache
from itertools import combinations, cycle, product
from typing import NamedTuple

import pytest

from autostage.api.manifests.cel import check_spec
from tests.runtime import harness

pytestmark = pytest.mark.slow
SEED, LEAST_STEPS, MOST_RANKS, MAX_GRAD_NORM = 0, 5, 8, 0.25


class Chain(NamedTuple):
    """One training run, which changes its plan every few steps."""

    model: str
    device: str
    loss: str = "labels"
    evaluated: bool = False
    """Only for the written model, since each rank traces an evaluation by itself."""


CHAINS = [
    Chain("written", "cpu", evaluated=True),
    Chain("llama", "cpu"),
    Chain("gpt2", "cpu"),
    Chain("qwen3_moe", "cpu", "balance"),
    Chain("mixtral", "cpu"),
    Chain("written", "gpu"),
    Chain("llama", "gpu"),
    Chain("gpt2", "gpu"),
    Chain("qwen3_moe", "gpu"),
    Chain("mixtral", "gpu", "balance"),
]
DENSE, MIXTURES, DEVICES = ("written", "llama", "gpt2"), ("qwen3_moe", "mixtral"), ("cpu", "gpu")

EXCHANGES = {name: {"context": 2, "contextExchange": name} for name in ("all-to-all", "ring")}
LEVELS = {f"shard {name}": {"shardLevel": name} for name in ("optimizer", "gradients", "weights")}
OPS = {f"recompute {name}": {"recomputeOps": name} for name in ("elementwise", "non-attention", "all")}
SCHEDULES = {
    name: {"stages": 2, "schedule": name} for name in ("gpipe", "1f1b", "interleaved", "zero-bubble")
}
SWITCHES = {
    "fused": {},
    "sequence": {"sequence": True},
    "expert": {"expert": 2},
    "shards": {},
    "offload": {"offload": True},
    "recompute layers": {"recomputeLayers": 0.5},
}
DEGREES = {"replicas": {"replicas": 2}, "microbatches": {"microbatches": 2}, "tensor": {"tensor": 2}}
TECHNIQUES = SWITCHES | EXCHANGES | LEVELS | OPS
PINS = TECHNIQUES | SCHEDULES | DEGREES
"""A combination is a set of these names."""
CHOICES = [*([name] for name in SWITCHES | DEGREES), *map(list, (EXCHANGES, LEVELS, OPS, SCHEDULES))]
"""A combination has at most one name of each."""


def pairs(names):
    return set(map(frozenset, combinations(names, 2)))


def crossed(some, others):
    return set(map(frozenset, product(some, others)))


IMPOSSIBLE = set().union(
    *map(pairs, CHOICES),
    crossed(["zero-bubble"], [*OPS, "recompute layers"]),
    crossed(["zero-bubble", "interleaved"], [*LEVELS, "shards"]),
    crossed(["expert"], DENSE),
    crossed(["offload"], ["cpu"]),
    crossed(["balance"], ["microbatches", "interleaved", "zero-bubble"]),  # It needs a whole batch at once.
)
WANTED = pairs(PINS) | crossed(TECHNIQUES, DENSE + MIXTURES) | crossed(PINS, DEVICES)
WANTED = (WANTED | crossed(["balance"], ["expert", "sequence", "replicas", "1f1b", *EXCHANGES])) - IMPOSSIBLE
ONLY_ON_GPUS = {pair for pair in WANTED if pair & {"gpu", "offload"}}
NEEDS = {
    "sequence": {"tensor"},
    "expert": {"fused"},
    "shards": {"replicas"},
    "interleaved": {"microbatches"},
    "zero-bubble": {"microbatches"},
}


def pins_of(names):
    pins = {"stages": 1, "replicas": 1, "context": 1, "tensor": 1, "expert": 1, "microbatches": 1}
    pins |= {"sequence": False, "offload": False}
    pins |= {"sharded": bool(names & LEVELS.keys()), "recompute": bool(names & OPS.keys())}
    for name in names:
        pins |= PINS[name]
    if "shards" in names:  # Two copies of the weights, each on two ranks.
        pins |= {"replicas": 4 // pins["context"], "shards": 2 // pins["context"]}
    return pins


def ranks_of(names):
    pins = pins_of(names)
    return pins["stages"] * pins["replicas"] * pins["context"] * pins["tensor"]


def pairs_in(chain, names):
    return pairs([chain.model, chain.device, chain.loss, *names])


def is_legal(chain, names):
    return (
        all(NEEDS.get(name, set()) <= names for name in names)
        and (names & LEVELS.keys() or "shards" not in names)
        and (names & OPS.keys() or "recompute layers" not in names)
        and (names & {"replicas", *EXCHANGES} or not names & {"expert", *LEVELS})
        and (chain.loss == "balance" or "microbatches" in names or not names & SCHEDULES.keys())
        and ranks_of(names) <= MOST_RANKS
        and not pairs_in(chain, names) & IMPOSSIBLE
    )


def best_combination(chain, missing, rng):
    """Returns, of many legal draws, the one with the most `missing` pairs for its ranks."""
    draws = []
    while len(draws) < 500:
        names = frozenset(rng.choice(choice) for choice in CHOICES if rng.random() < 0.6)
        if is_legal(chain, names := names.union(*(NEEDS.get(name, ()) for name in names))):
            draws.append(names)

    def gain(names):
        new = pairs_in(chain, names) & missing
        return (len(new) + 2 * len(new & ONLY_ON_GPUS)) / max(ranks_of(names) + 2, 6)

    return max(sorted(draws, key=len), key=gain)


@cache
def drawn():
    """Returns each chain's combinations: two, and more where pairs are missing. A GPU's run costs most."""
    rng, missing, chains = random.Random(SEED), set(WANTED), {chain: [] for chain in CHAINS}
    for chain in cycle(CHAINS):
        names = best_combination(chain, missing, rng)
        new = pairs_in(chain, names) & missing
        if len(chains[chain]) < 2 or (new & ONLY_ON_GPUS if chain.device == "gpu" else new):
            chains[chain].append(names)
            missing -= new
        if not missing and all(len(runs) > 1 for runs in chains.values()):
            return chains


def job_of(chain, names, steps):
    if chain.model == "written":
        entrypoint, params = "written", {"data": "ragged", "logs": chain.evaluated}
    else:
        entrypoint, params = "language_model", {"data": "ragged", "family": chain.model}
    if chain.model in MIXTURES:
        params["output_router_logits"] = chain.loss == "balance"
    training = {"steps": steps, "maxGradNorm": MAX_GRAD_NORM, "fuse": "fused" in names, "compile": False}
    return harness.job(
        f"long_contexts:{entrypoint}", params, training=training, device=chain.device, **pins_of(names)
    )


def names_in(plan, graph):
    """Returns the combination that a plan really has."""
    recomputes = all(stage.recompute for stage in plan.stages)
    keeps_ops = any(chunk.kept_ops for chunk in plan.chunks)
    has = {
        "fused": graph.fused and not plan.runs_module,
        "sequence": plan.sequence,
        "expert": plan.expert > 1,
        "shards": 1 < plan.shard_ranks < plan.dims.gradient_ranks,
        "offload": plan.offload,
        "recompute layers": plan.recompute_layers == 0.5 and any(c.plain_segments for c in plan.chunks),
        "replicas": plan.replicas > 1,
        "microbatches": plan.microbatches > 1,
        "tensor": plan.tensor > 1,
        plan.context_exchange: plan.context > 1,
        f"shard {'weights' if plan.runs_module else plan.shard_level}": plan.sharded,
        f"recompute {plan.recompute_ops or 'all'}": recomputes and (keeps_ops or not plan.recompute_ops),
        plan.schedule: len(plan.stages) > 1,
    }
    return {name for name, holds in has.items() if holds}


def test_the_draws_are_valid_jobs_that_hold_every_possible_pair():
    runs = [(chain, names) for chain, all_names in drawn().items() for names in all_names]
    for chain, names in runs:
        check_spec(job_of(chain._replace(device="cpu"), names, 1).spec)
    assert WANTED - set().union(*(pairs_in(*run) for run in runs)) == set()
    assert sum(ranks_of(names) > 4 for _, names in runs) < len(runs) / 3


@pytest.mark.usefixtures("shared_trace")
@pytest.mark.parametrize(
    "chain",
    [pytest.param(chain, marks=[pytest.mark.gpu] * (chain.device == "gpu")) for chain in CHAINS],
    ids=lambda chain: f"{chain.model}-{chain.device}",
)
def test_a_run_that_keeps_changing_its_plan_matches_plain_pytorch(chain, tmp_path):
    runs, done = drawn()[chain], 0
    for names in runs:
        steps = done + max(2, -(-LEAST_STEPS // len(runs)))
        print(f"until step {steps}:", ", ".join(sorted(names)))
        assignment = job_of(chain, names, steps)
        plan = harness.plan_of(assignment)
        assert names_in(plan, harness.graph_of(assignment)) == names
        before = harness.read_metrics(tmp_path) if done else []
        actual = harness.train(assignment, tmp_path, plan)
        records = harness.read_metrics(tmp_path)
        assert records[:done] == before, "the run started again"
        assert all(record["grad_norm"] > MAX_GRAD_NORM for record in records)

        expected = harness.plain(job_of(chain._replace(device="cpu", evaluated=False), names, steps))
        harness.assert_matches(actual, expected)
        if chain.evaluated:
            training = harness.training_of(assignment)
            for name, value in harness.plain_loss(training, expected.model, training.eval_dataset).items():
                assert records[-1][f"eval_{name}"] == pytest.approx(value.item(), rel=harness.TOLERANCE)
        done = steps
