"""A rank builds only its share, and gets the values that the whole model would have."""

import copy

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.model.deferred_init import build_deferred, build_materialized, state_tensors
from autostage.runtime.tensor_io.pieces import TensorPiece
from autostage.runtime.weights import mersenne
from autostage.runtime.weights.loading import WeightFiles
from autostage.runtime.weights.random_init import build_exact_deferred, initialize_pieces
from benchmarks.checkpoints import read_bytes
from tests.runtime import harness
from tests.runtime.harness import check, job
from tests.runtime.jobs import initialisers
from tests.runtime.jobs.regressions import Wide


def seeded(factory):
    torch.manual_seed(5)
    return factory()


def test_a_deferred_model_of_terabytes_takes_no_memory():
    def factory():
        layer = nn.Linear(8192, 8192)
        return nn.Sequential(
            *(copy.deepcopy(layer) for _ in range(32)), nn.Linear(8192, 8192), nn.Linear(10**6, 10**6)
        )

    build_deferred(Wide, 0)  # the imports behind a dispatch mode
    before = psutil.Process().memory_info().rss
    model = build_deferred(factory, 0).model
    assert sum(parameter.nbytes for parameter in model.parameters()) > 4e12
    assert psutil.Process().memory_info().rss - before < 50e6


def test_the_generator_jumps_to_where_drawing_would_leave_it():
    generator = torch.Generator().manual_seed(3)
    for words in (3_000_000, 0, 5, 624, 619, 624 * 4096, 6_000_001):
        jumped = mersenne.advanced(generator.get_state(), words)
        torch.empty(words).uniform_(generator=generator)
        assert jumped.equal(generator.get_state())


def part_of(name, tensor, part):
    """The second third of the rows, the last half of the columns, or all."""
    piece = TensorPiece.whole(name, torch.full_like(tensor, 7))
    if part == "rows" and tensor.ndim:
        return piece.narrow(0, len(tensor) // 3, len(tensor) // 3)
    if part == "columns" and tensor.ndim > 1:
        return piece.narrow(1, tensor.shape[1] // 2, tensor.shape[1] - tensor.shape[1] // 2)
    return piece


@pytest.mark.parametrize("factory", [*initialisers.BY_PIECES, *initialisers.WHOLE], ids=lambda f: f.__name__)
def test_pieces_have_the_values_of_the_whole(factory):
    whole, deferred = state_tensors(seeded(factory)), build_deferred(factory, 5)
    assert deferred.attributes_exact or factory in initialisers.WHOLE
    for name, tensor in state_tensors(deferred.model).items():
        assert name in deferred.uninitialized or tensor.equal(whole[name])
    for part in ("rows", "columns", "all"):
        pieces, builds = [part_of(name, tensor, part) for name, tensor in whole.items()], []
        initialize_pieces(lambda builds=builds: builds.append(None) or factory(), 5, deferred, pieces, pieces)
        assert [p.key for p in pieces if not p.values.equal(p.within(whole[p.key]))] == []
        assert part == "all" or len(builds) == (2 if factory in initialisers.WHOLE else 1)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_a_factory_that_loads_its_own_weights_is_kept_by_pieces(stored, tmp_path):
    initialisers.llama().to(stored).save_pretrained(tmp_path)

    def factory():
        kind = transformers.LlamaForSequenceClassification
        return kind.from_pretrained(tmp_path, num_labels=200, dtype=torch.float32)

    test_pieces_have_the_values_of_the_whole(factory)


def test_a_rank_draws_only_its_own_numbers():
    def factory():
        model = nn.Sequential(*(nn.Linear(2**15, 2**15, bias=False) for _ in range(16)), nn.Linear(2, 2))
        return model.apply(lambda part: isinstance(part, nn.Linear) and nn.init.normal_(part.weight))

    # Drawing all 34 billion would take minutes and 64 GiB.
    rows = [TensorPiece("9.weight", (2**15, 2**15), (500, 0), torch.empty(4, 2**15))]
    initialize_pieces(factory, 0, build_deferred(factory, 0), rows, rows)
    generator = torch.Generator()
    earlier = 16 * 2**30 + 6 + 9 * 2**30 + 500 * 2**15
    generator.set_state(mersenne.advanced(generator.manual_seed(0).get_state(), earlier))
    assert rows[0].values.equal(torch.randn(4, 2**15, generator=generator))


@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x.tolist(), lambda x: float(x[0]), lambda x: [x.numpy()[0]]]
)
def test_random_values_outside_the_weights_are_exact_too(keep):
    def factory():
        model, kept = Wide(), keep(torch.randn(3))
        model.closure = lambda: str(kept)
        return model

    assert build_deferred(Wide, 5).attributes_exact and not build_deferred(factory, 5).attributes_exact
    exact = build_exact_deferred(factory, 5, lambda: None)
    assert exact.model.closure() == seeded(factory).closure() and "layers.1.weight" in exact.uninitialized


@pytest.mark.parametrize(
    "keep", [lambda w: w.detach().clone(), lambda w: w.data[5], lambda w: nn.Linear(200, 200).weight]
)
def test_weights_that_only_a_closure_holds_have_their_values(keep):
    def factory():
        model = Wide()
        kept = keep(model.layers[1].weight)
        model.closure = lambda: kept
        return model

    assert not build_deferred(factory, 5).attributes_exact
    assert build_exact_deferred(factory, 5, lambda: None).model.closure().equal(seeded(factory).closure())


def test_weights_made_outside_the_factory_are_left_alone():
    pretrained = nn.Linear(200, 200)
    values = pretrained.weight.detach().clone()

    def factory():
        head = nn.Linear(200, 200)
        head.weight = pretrained.weight
        return head

    build_deferred(factory, 0)
    assert pretrained.weight.equal(values)


def test_a_factory_that_caches_its_model_is_refused():
    cached = []

    def factory():
        cached[:] = cached or [Wide()]
        return cached[0]

    build_deferred(factory, 0)
    with pytest.raises(UserError, match="cached"):
        build_materialized(factory, 0)


def test_random_initialisation_does_not_depend_on_the_plan(tmp_path):
    check(job("regressions:wide", {"init": "truncated"}, training={"seed": 3}, stages=3), tmp_path)


@pytest.mark.parametrize(
    ("pins", "left_out"),
    [({"stages": 3}, ""), ({"stages": 2}, "layers.3"), ({"replicas": 2, "sharded": True}, "")],
)
def test_weights_load_stage_by_stage_and_the_rest_is_initialised(pins, left_out, tmp_path):
    stored = {
        name: value
        for name, value in seeded(Wide).state_dict().items()
        if name.rpartition(".")[0] != left_out
    }
    save_file(stored, tmp_path / "start.safetensors")
    assignment = job("regressions:wide", {"weights": str(tmp_path / "start.safetensors")}, **pins)
    assert any("layers.3.weight" in note for note in harness.graph_of(assignment).notes) == bool(left_out)
    check(assignment, tmp_path / "out")


@pytest.mark.parametrize(("family", "joined_only"), [("Mixtral", True), ("NomicBert", False)])
def test_weights_that_transformers_converts_are_read_by_pieces(family, joined_only, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 8, "num_hidden_layers": 1}
    configuration = getattr(transformers, f"{family}Config")(vocab_size=64, **sizes)
    saved = transformers.AutoModel.from_config(configuration)
    saved.save_pretrained(tmp_path)
    whole, files = dict(saved.named_parameters()), WeightFiles(tmp_path, saved)
    assert whole.keys() - load_file(tmp_path / "model.safetensors").keys() and not files.missing
    for part in ("rows", "columns"):
        pieces, before = [part_of(name, tensor, part) for name, tensor in whole.items()], read_bytes()
        files.read_into(pieces)
        assert not joined_only or read_bytes() - before < 1.05 * sum(piece.values.nbytes for piece in pieces)
        assert all(piece.values.equal(piece.within(whole[piece.key])) for piece in pieces)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "no safetensors file"),
        (b"not tensors", "cannot be read"),
        ({"layers.0.weight": torch.ones(2, 2)}, r"layers.0.weight has shape \[2, 2\]"),
        ({"net.0.weight": torch.ones(2, 2)}, "holds net.0.weight, where the model"),
    ],
)
def test_unusable_weights_are_refused(content, words, tmp_path):
    if isinstance(content, bytes):
        (tmp_path / "model.safetensors").write_bytes(content)
    elif content:
        save_file(content, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=words):
        WeightFiles(tmp_path, Wide())


def test_some_of_the_numbered_files_are_refused(tmp_path):
    model = nn.Linear(2, 2)
    save_file({"weight": model.weight.detach()}, first := tmp_path / "model-00001-of-00002.safetensors")
    for path in (tmp_path, first):
        with pytest.raises(UserError, match="one of 2 files"):
            WeightFiles(path, model)
    save_file({"bias": model.bias.detach()}, tmp_path / "model-00002-of-00002.safetensors")
    assert not WeightFiles(tmp_path, model).missing
