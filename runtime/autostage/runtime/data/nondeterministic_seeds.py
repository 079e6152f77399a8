"""Finds in a data set's code a seed from the clock, the process id or the system's entropy.

Samples cannot show it: it may act only in a later epoch, or happen to be equal in two processes.
"""

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

from autostage.runtime.data.samples import SampleStream
from autostage.runtime.user_code.references import job_codes

_ENTROPY = {"SystemRandom", "secrets", "urandom", "getrandom", "uuid1", "uuid4"}
_VARYING = {"time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "now", "utcnow", "getpid"}
_RESEEDING = {"seed", "manual_seed"}
_SEEDING = {*_RESEEDING, "Random", "RandomState", "default_rng", "SeedSequence", "shuffle"}
_REORDERING = {"shuffle", "sample", "permutation", "permuted", "randperm"}
_STATEMENT_ENDS = ("STORE_", "POP_TOP", "POP_JUMP", "RETURN_")

_Name = str | tuple[CodeType, str]
"""A global or attribute name, or a local variable's name together with its function."""


@dataclass
class _Statement:
    reads: set[_Name] = field(default_factory=set)
    writes: set[_Name] = field(default_factory=set)


def may_seed_nondeterministically(samples: SampleStream) -> bool:
    """Whether the data set or collate_fn may seed from the clock, process id or entropy. In doubt, yes."""
    names = {name for code in job_codes([samples.dataset, samples.collate_fn]) for name in code.co_names}
    return bool(names & _ENTROPY or (names & _VARYING and names & _SEEDING))


def shuffles_nondeterministically(samples: SampleStream) -> bool:
    """Whether such a seed reaches an iterable's shuffle.

    A clock that only times it, or seeds noise, does not count.
    """
    if samples.map_style:
        return False
    statements = [statement for code in job_codes([samples.dataset]) for statement in _statements(code)]
    tainted: set[_Name] = {*_ENTROPY, *_VARYING}
    while more := {name for each in statements if each.reads & tainted for name in each.writes} - tainted:
        tainted |= more
    return any(each.reads & tainted and each.reads & _REORDERING for each in statements)


def _statements(code: CodeType) -> Iterator[_Statement]:
    statement, last = _Statement(), list[_Name]()
    for instruction in dis.get_instructions(code):
        op, names = instruction.opname, list[_Name]()
        if instruction.opcode in dis.haslocal:  # One instruction may stand for two.
            held = instruction.argval
            names += [(code, name) for name in (held if isinstance(held, tuple) else [held])]
        elif instruction.opcode in (*dis.hasname, *dis.hasfree):
            names.append(instruction.argval)
        if op.startswith("STORE_") and names:
            statement.writes.update(names[: op.count("STORE_")])
            names = names[op.count("STORE_") :]
        elif op == "RETURN_VALUE":
            statement.writes.add(code.co_name)
        if op.startswith(_STATEMENT_ENDS):
            yield statement
            statement = _Statement()
        if _RESEEDING.intersection(names) and "self" not in [name[-1] for name in last]:
            statement.writes.update(last)  # `rng.seed(...)` changes `rng`.
        if names != ["time"] or op == "LOAD_GLOBAL":  # An attribute of that name may be a column.
            statement.reads.update(names)
        last = names[-1:]
