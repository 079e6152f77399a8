"""Data is tokenized once, by any number of processes, and what is known of it without reading it holds."""

import fcntl
import threading

import numpy as np
import pytest

from autostage.runtime.data.layout import infer_layout
from autostage.runtime.data.samples import SampleStream
from autostage.runtime.huggingface import sft
from autostage.runtime.huggingface.data import tokenized
from autostage.runtime.huggingface.data.cache import TokenCache
from autostage.runtime.huggingface.data.encoding import RowEncoder
from autostage.runtime.huggingface.pretrained import PretrainedFolder
from autostage.runtime.identity.samples import summarize_samples
from tests.runtime.huggingface import tiny


def test_only_what_is_new_or_damaged_is_tokenized(model, cache, tmp_path, monkeypatch):
    rows = tiny.rows("completions", 60)
    data, counts, tokenize = tiny.write(tmp_path / "a.jsonl", rows), [], RowEncoder.tokenize
    in_one_block = tiny.samples(sft(model, data, max_length=500).dataset)
    monkeypatch.setattr(tokenized, "_BLOCK_CHARACTERS", 1000)
    monkeypatch.setattr(
        RowEncoder, "tokenize", lambda *given: counts.append(len(given[1])) or tokenize(*given)
    )

    def tokenized_rows(data, **params):
        counts.clear()
        assert tiny.samples(sft(model, data, **params).dataset)[:59] == in_one_block[:59]
        return sum(counts)

    assert tokenized_rows(data) == 60
    second_block = counts[1]
    assert tokenized_rows(tiny.write(tmp_path / "copy.jsonl", rows)) == 0
    (block,) = cache.glob("autostage/*/000001.safetensors")
    block.write_bytes(block.read_bytes()[:-1])
    assert tokenized_rows(data) == second_block
    assert tokenized_rows(data, max_length=400) == 60
    assert tokenized_rows(tiny.write(tmp_path / "a.jsonl", [*rows[:59], rows[0]])) == 60


def test_a_block_that_another_took_is_left_for_last_and_made_if_that_one_is_killed(model, cache):
    tokens, made = TokenCache([], PretrainedFolder(model, None), None), []
    others_lock = (tokens.folder / "000001.lock").open("a")
    fcntl.flock(others_lock, fcntl.LOCK_EX)

    def encode(number):
        made.append(number)
        if number == 2:
            threading.Timer(0.05, others_lock.close).start()
        return {"tokens": np.arange(3)}, {"number": number}

    assert [facts["number"] for facts in tokens.fill(lambda: range(3), encode)] == [0, 1, 2]
    assert made == [0, 2, 1]


def test_a_cache_that_cannot_be_written_is_no_obstacle(model, tmp_path, monkeypatch):
    data = tiny.write(tmp_path / "a.jsonl", tiny.rows("text", 3))
    monkeypatch.setenv("HF_DATASETS_CACHE", f"{data}/below-a-file")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert len(sft(model, data).dataset) == 3


def test_one_row_among_many_is_seen_by_the_plan_and_by_the_runs_identity(model, cache, tmp_path):
    def stream(odd_one):
        rows = [{"prompt": "the value of an object", "completion": " is"}] * 1000
        rows[501] = rows[0] | {"completion": " is" * 30}
        rows[777] = rows[0] | {"completion": odd_one}
        training = sft(model, tiny.write(tmp_path / "a.jsonl", rows))
        return SampleStream(training.dataset, training.collate_fn, 0)

    samples = stream(" to")
    ((tokens, _),) = samples.dataset[501]
    assert infer_layout(samples).scan_lengths() == ([len(tokens), 31], True)
    one, other = (summarize_samples(each, each.dataset, []) for each in (samples, stream(" of")))
    assert not one.has_samples_of(other)


@pytest.mark.parametrize("count", [1, 50])
def test_packing_keeps_every_document_whole_and_once(count, model, cache, tmp_path):
    data = tiny.write(tmp_path / "a.jsonl", tiny.rows("completions", count))
    single, packed = (
        tiny.samples(sft(model, data, max_length=64, packing=on).dataset) for on in (False, True)
    )
    assert sorted(document for row in packed for document in row) == sorted(row[0] for row in single)
    lengths = [sum(len(tokens) for tokens, _ in row) for row in packed]
    assert max(lengths) <= 64 and len(packed) <= sum(lengths) / 64 * 1.1 + 1
