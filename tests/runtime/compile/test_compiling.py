"""Compiled stages give plain PyTorch's results, start together, and survive their cache and their tools."""

import os
import zipfile
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.compile import compiler
from autostage.runtime.compile.cache import CodeCache
from autostage.runtime.compile.graphs import compiled_graph
from autostage.runtime.compile.heartbeat import CompileHeartbeat
from autostage.runtime.compile.modules import compile_blocks
from autostage.runtime.model.masked_means import MaskedMeans, MeanTerms
from autostage.runtime.output.folder import FolderOwner, OutputFolder
from autostage.runtime.verification.check import verified_job, verify
from tests.runtime import harness
from tests.runtime.compile.one_chunk import check_gradients
from tests.runtime.harness import job

LANGUAGE, SMALL = "language_models:language_model", "compiled_jobs:normalised"


def train(assignment, output, backend=None, environment=None, pinned=None):
    """Returns the result, the plan and all that the ranks said."""
    plan, events = harness.plan_of(assignment).model_copy(update={"compiled": True}), []
    spec = assignment.spec.model_copy(deep=True)
    spec.training.compile = pinned
    if backend:
        spec.params = {"inner": spec.entrypoint, "backend": backend, "environment": environment or {}}
        spec.entrypoint = "tests.runtime.jobs.compiled_jobs:job"
    result = harness.train(assignment.model_copy(update={"spec": spec}), output, plan, events.append)
    return result, plan, "\n".join(event for event in events if isinstance(event, str))


def check(assignment, output, *how):
    actual, _, said = train(assignment, output, *how)
    expected = harness.plain(assignment, assignment.spec.training.micro_batch_size)
    harness.assert_matches(actual, expected)
    torch.testing.assert_close(actual.weights, dict(expected.weights), rtol=1e-3, atol=1e-5)
    return said


@pytest.mark.parametrize(
    "pins",
    [
        {"replicas": 2},
        {"replicas": 2, "sharded": True, "recompute": True},
        {"stages": 2, "schedule": "zero-bubble"},
        {"stages": 2, "replicas": 2, "sharded": True, "schedule": "1f1b"},
        {"tensor": 2},
    ],
    ids=str,
)
@pytest.mark.usefixtures("shared_trace")
@pytest.mark.quick_cases(2)
def test_tied_weights_and_masked_means_under_each_kind_of_plan(pins, tmp_path):
    said = check(job(LANGUAGE, microbatches=2, **pins), tmp_path)
    assert said.startswith("Compiled") and "eagerly" not in said


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_replicas_exchange_batch_norms_statistics(sharded, tmp_path):
    check(job(SMALL, replicas=2, sharded=sharded), tmp_path)


@pytest.mark.slow
def test_varying_lengths_and_evaluation(tmp_path):
    said = check(job("language_models:ragged", {"evaluate": True}, microbatches=2, recompute=True), tmp_path)
    assert "Compiled" in said and "eagerly" not in said
    assert "eval_loss" in harness.read_metrics(tmp_path)[-1]


def test_a_model_without_a_graph_has_its_blocks_compiled(tmp_path):
    assert "Compiled" in check(job("odd_habits:odd", {"habit": "counter"}, microbatches=1), tmp_path)


@pytest.mark.slow
def test_verifying_switches_dropout_off_inside_compiled_blocks():
    params, settings = {"dropout": 0.5, "layers": 1}, {"compile": True}
    verified, events = verified_job(job(LANGUAGE, params, training=settings, replicas=2, sharded=True)), []
    assert verify(verified, harness.plan_of(verified), events.append).matches
    said = "\n".join(event for event in events if isinstance(event, str))
    assert said.startswith("Compiled") and "eagerly" not in said


def test_stages_compile_at_once_and_may_outlast_the_peer_timeout(tmp_path):
    environment = {"COMPILING_LOG": str(tmp_path), "COMPILING_SECONDS": "7 1"}
    assignment = job(SMALL, training={"peerTimeoutSeconds": 3}, stages=2, microbatches=2, schedule="1f1b")
    assignment.spec.parallelism.placer = "dp"
    check(assignment, tmp_path / "run", "slow", environment)
    first, second = ([*map(float, (tmp_path / f"compiling-{r}").read_text().split())] for r in range(2))
    assert second[0] < first[1]


def test_a_missing_compiler_is_refused_only_if_compiling_was_asked_for(tmp_path):
    assignment, how = job(SMALL, microbatches=2), ("inductor", {"CXX": "no-such-compiler"})
    with pytest.raises(UserError, match=r"needs a C\+\+ compiler \(no-such-compiler\)"):
        train(assignment, tmp_path, *how, pinned=True)
    assert "Training runs eagerly" in check(assignment, tmp_path, *how)


@pytest.mark.slow
def test_inductor_draws_the_eager_dropout_masks_and_resumes_from_its_cache(tmp_path):
    short, long = (job("compiled_jobs:noisy", training={"steps": steps}, microbatches=2) for steps in (2, 4))
    # Trying out vector instructions takes most of a cold start.
    how = "inductor", {"TORCHINDUCTOR_VEC_ISA_OK": "0"}
    assert train(short, tmp_path / "run", *how)[2].startswith("Compiled 1 part;")
    (archive,) = (tmp_path / "run" / "compiled").iterdir()
    stored = archive.stat().st_mtime_ns
    assert any(name.endswith(".so") for name in zipfile.ZipFile(archive).namelist())
    actual, _, said = train(long, tmp_path / "run", *how)
    assert "Compiled 1 part from the cache" in said
    assert archive.stat().st_mtime_ns == stored, "something was compiled again"
    eager = harness.train(long, tmp_path / "eager")
    torch.testing.assert_close(
        [actual.losses, actual.weights], [eager.losses, eager.weights], rtol=1e-4, atol=1e-6
    )


@pytest.fixture
def here(monkeypatch):
    """A compiler in this process, and its notes. aot_eager makes the same graphs as inductor, but no code."""
    monkeypatch.setattr(compiler, "BACKEND", "aot_eager")
    notes, heartbeat = [], CompileHeartbeat(lambda: None)
    yield compiler.Compiler(False, heartbeat, notes.append), notes
    heartbeat.close()
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("entrypoint", "params", "recompute", "note"),
    [
        (SMALL, {}, True, None),
        ("random_graphs:random_net", {"seed": 1}, False, None),
        ("odd_habits:odd", {"habit": "autograd function"}, False, "autograd_function"),
        ("odd_habits:odd", {"habit": "tensor hook"}, False, "gradient_hook"),
    ],
)
def test_statistics_writes_and_the_users_own_code_keep_their_effect(
    entrypoint, params, recompute, note, here
):
    own, notes = here
    check_gradients(entrypoint, params, partial(compiled_graph, own), recompute=recompute, together=2)
    assert own.compiled_functions and notes == ([f"these ops run eagerly: {note}"] if note else [])


def test_a_block_with_a_mean_over_labels_stays_in_sight_of_its_weighting(here):
    class Head(nn.Linear):
        def forward(self, x):
            return nn.functional.cross_entropy(super().forward(x), torch.tensor([0, -100, 1]))

    (own, notes), model, batch = here, nn.Sequential(nn.Linear(2, 2), Head(2, 2)), torch.ones(3, 2)
    plain = model(batch)
    compile_blocks(own, model, lambda: True)
    for learning in (False, True):
        with torch.set_grad_enabled(learning), MaskedMeans(MeanTerms(lambda call: 3 / float(call.count))):
            weighted = model(batch)
        torch.testing.assert_close(weighted, 3 * plain)
    assert own.compiled_functions == 1 and notes == ["1 runs eagerly: it may take part in a mean over labels"]


def test_what_the_compiler_fails_on_runs_eagerly(here, monkeypatch):
    def broken(graph, inputs):
        raise OSError("the compiler is broken")

    monkeypatch.setattr(compiler, "BACKEND", broken)
    own, notes = here
    check_gradients(SMALL, {}, partial(compiled_graph, own))
    assert not own.compiled_functions and "the compiler is broken" in notes[0]


def test_ever_new_inputs_end_up_eager_and_errors_of_the_code_itself_are_raised(here, monkeypatch):
    monkeypatch.setattr(compiler, "BACKEND", "eager")
    own, notes = here
    function = compiler.CompiledFunction(own, "it", lambda values, index: values[index] * 2)
    for size in range(2, 12):
        assert function(torch.ones(size), torch.tensor([1])) == 2
    assert own.compilations == 6 and len(notes) == 1
    with pytest.raises(IndexError):
        compiler.CompiledFunction(own, "it", lambda values, index: values[index])(
            torch.ones(2), torch.tensor([5])
        )
    assert len(notes) == 1


@pytest.fixture
def caches(tmp_path):
    """Opens the cache of a new rank. Gives it, its working folder and its notes."""
    opened = []

    def open_cache(key="key", attempt=1):
        notes, folder = [], OutputFolder(str(tmp_path), FolderOwner(run_id="run", attempt=attempt))
        opened.append(CodeCache(folder, 0, key, notes.append))
        return opened[-1], tmp_path / os.environ["TORCHINDUCTOR_CACHE_DIR"], notes

    with patch.dict(os.environ):
        yield open_cache
    for cache in opened:
        cache.close()


def stored(caches, **options):
    cache, work, notes = caches(**options)
    (work / "a.so").write_bytes(b"code")
    (work / "b.so").write_bytes(os.urandom(4096))
    cache.store()
    return cache.archive, notes


@pytest.mark.parametrize("damage", [lambda data: data[:2000], lambda data: data[:2000] + b"xx" + data[2002:]])
def test_nothing_of_a_damaged_archive_is_used(damage, caches):
    archive, _ = stored(caches)
    archive.write_bytes(damage(archive.read_bytes()))
    cache, work, notes = caches()
    assert not cache.restore() and not list(work.iterdir()) and "damaged" in notes[0]
    stored(caches)
    assert caches()[0].restore()


def test_other_plans_archives_are_not_read_and_do_not_pile_up(caches, tmp_path):
    for key in range(12):
        stored(caches, key=key)
    assert len(list((tmp_path / "compiled").iterdir())) == 8
    assert not caches("another")[0].restore()


def test_a_superseded_attempt_or_an_unwritable_folder_stores_nothing(caches, tmp_path):
    (tmp_path / "run.json").write_text(FolderOwner(run_id="run", attempt=2).model_dump_json())
    archive, notes = stored(caches, attempt=1)
    assert not archive.exists() and "taken over" in notes[0]
    (tmp_path / "compiled").write_text("the user's file")
    assert "not saved" in stored(caches, attempt=2)[1][0]
