"""Finds in a data set's code a seed from the clock, the process id or the system's entropy.

Samples cannot show it: it may act only in a later epoch, or happen to be equal in two processes.
"""

import dis
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType

from autostage.runtime.data.samples import SampleStream
from autostage.runtime.user_code import plain_values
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


def shuffle_seeds(samples: SampleStream) -> str | None:
    """Returns a digest of such seeds that reach an iterable's shuffle, or None if they cannot be compared.

    Only attributes that the constructor sets can be compared. It may take the clock merely when it is given
    no seed, which their values show and its code does not. A clock that only times the data set, or seeds
    noise, does not count. With no such seed the digest is empty.
    """
    if samples.map_style:
        return ""
    constructors = {
        getattr(vars(base).get(name), "__code__", None)
        for base in type(samples.dataset).__mro__
        for name in ("__init__", "__post_init__")
    }
    building, reading = list[_Statement](), list[_Statement]()
    for code in job_codes([samples.dataset]):
        (building if code in constructors else reading).extend(_statements(code))
    tainted = _spread({*_ENTROPY, *_VARYING}, building + reading)
    if not _reorders(tainted, building + reading):
        return ""
    if _reorders(tainted, building) or _reorders(_spread({*_ENTROPY, *_VARYING}, reading), reading):
        return None
    written = {name for each in building for name in each.writes & tainted if isinstance(name, str)}
    seeds = sorted(name for name in written if _reorders(_spread({name}, reading), reading))
    with suppress(KeyError, TypeError, plain_values.NotPlain):
        values = [vars(samples.dataset)[name] for name in seeds]
        return hashlib.sha256(plain_values.dumps(values)).hexdigest()[:32]
    return None


def _spread(names: set[_Name], statements: list[_Statement]) -> set[_Name]:
    """Returns the names, and all that the statements compute from them."""
    while more := {name for each in statements if each.reads & names for name in each.writes} - names:
        names = names | more
    return names


def _reorders(names: set[_Name], statements: list[_Statement]) -> bool:
    return any(each.reads & names and each.reads & _REORDERING for each in statements)


def _statements(code: CodeType) -> Iterator[_Statement]:
    statement, last, last_op = _Statement(), list[_Name](), ""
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
        # `self.config.seed` only reads a setting. For a method, `argrepr` says more than the name.
        is_setting = op == last_op == "LOAD_ATTR" and instruction.argrepr == instruction.argval
        if _RESEEDING.intersection(names) and not is_setting and "self" not in [name[-1] for name in last]:
            statement.writes.update(last)  # `rng.seed(...)` changes `rng`.
        if names != ["time"] or op == "LOAD_GLOBAL":  # An attribute of that name may be a column.
            statement.reads.update(names)
        last, last_op = names[-1:], op
