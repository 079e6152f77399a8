"""Data as people save it gives the samples of a clean file, or a message with the place and the cause."""

import csv
import gzip
import io
import json

import pyarrow.parquet
import pytest

from autostage.api.errors import UserError
from autostage.runtime.huggingface.data.encoding import RowEncoder
from autostage.runtime.huggingface.data.tokenized import tokenize_splits
from autostage.runtime.huggingface.pretrained import PretrainedFolder
from tests.runtime.huggingface import tiny
from tests.runtime.huggingface.tiny import say

ROWS = [
    {"prompt": 'Say "NA"; naïve, 猫\u2028', "completion": "NA"},
    {"prompt": "two\nlines", "completion": " 007"},
    {"prompt": "1.50", "completion": "42"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
GOOD = json.dumps(ROWS[2]) + "\n"


def table(delimiter=",", header=("prompt", "completion"), rows=None):
    csv.writer(file := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(
        [header, *(rows or (row.values() for row in ROWS))]
    )
    return file.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), file := io.BytesIO())
    return file.getvalue()


def chat(*messages):
    return json.dumps({"messages": messages}) + "\n"


@pytest.fixture(scope="module")
def encoder(model):
    return RowEncoder(PretrainedFolder(model, None), 96, None)


@pytest.fixture
def load(encoder, cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def samples_of(data, files=None, form="single", eval_data=None):
        for name, content in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tiny.samples(tokenize_splits(data, eval_data, encoder, form)[0])

    return samples_of


@pytest.fixture
def clean(load, encoder):
    samples, decode = load("clean.jsonl", {"clean.jsonl": JSONL}), encoder.pretrained.tokenizer.decode
    assert [decode(tokens) for ((tokens, _),) in samples] == [
        "".join(r.values()) + "<|endoftext|>" for r in ROWS
    ]
    return samples


SAME = {
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n").rstrip(),
    "joined.jsonl": JSONL.replace("\n", "\n\ufeff"),
    "ragged.jsonl": JSONL.replace('"42"', '42, "id": [1], "text": null').replace('"NA"}', '"NA", "id": "x"}'),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "list.json": json.dumps(ROWS, indent=2),
    "one-line.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "plain.csv": table().rstrip(),
    "excel.csv": "\ufeffsep=;\r\n" + table(";").replace("\n", "\r\n") + ";\r\n",
    "mac.csv": table().replace("\n", "\r"),
    "typed.csv": "\n" + table(header=("Prompt ", "COMPLETION")) + "\n\n",
    "indexed.tsv": table(
        "\t", ("", "prompt", "completion"), [(i, *r.values(), "") for i, r in enumerate(ROWS)]
    ),
    "table.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_gives_the_same_samples(name, load, clean):
    assert load(name, {name: SAME[name]}) == clean


def test_messages_are_the_same_in_a_table(load):
    rows = [{"messages": [say("user", "a"), say("assistant", "b") | extra]} for extra in ({}, {"weight": 1})]
    cells = [[json.dumps(row["messages"])] for row in rows]
    files = {"a.json": json.dumps(rows), "b.parquet": parquet(rows), "c.csv": table(",", ["messages"], cells)}
    assert load("a.json", files) == load("b.parquet") == load("c.csv")


def test_a_glob_may_not_take_in_the_held_out_rows(load):
    files = dict.fromkeys(["a.jsonl", "b.jsonl"], json.dumps(ROWS[0]))
    assert load("a.jsonl", files, eval_data="b.jsonl") == load("b.jsonl", eval_data="b.jsonl")
    with pytest.raises(UserError, match=r"includes b\.jsonl, which is in eval_data too"):
        load("*.jsonl", eval_data="./b.jsonl")


def test_folders_globs_lists_and_data_sets(load, clean, tmp_path):
    import datasets

    first, *rest = (json.dumps(row) for row in ROWS)
    files = {
        "set/a.jsonl": first,
        "set/more/b.json": "\n".join(rest),
        "set/README.md": "",
        "set/..data/a.jsonl": first,
    }
    assert load("set", files) == load("set/**/*.json*") == load(["set/a.jsonl", "set/more"]) == clean
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert load("saved") == load("saved/train") == clean

    card = "---\nconfigs:\n- config_name: en\n  data_files: [{split: extra, path: en/x.parquet}]\n---\n"
    named = {"path": "repository", "config": "en", "split": "extra[1:]"}
    assert load(named, {"repository/README.md": card, "repository/en/x.parquet": parquet(ROWS)}) == clean[1:]
    with pytest.raises(UserError, match=r"the split 'train' of the data set repository.*extra"):
        load({"path": "repository", "config": "en"})


REFUSED = {
    "utf-16.jsonl": (JSONL.encode("utf-16"), "line 1: it is not UTF-8"),
    "unmarked.csv": (table().encode("utf-16-le"), "line 1: it is not UTF-8"),
    "latin.csv": ("text\nplain\nnaïve\n".encode("cp1252"), "line 3: it is not UTF-8"),
    "cut.jsonl": (GOOD + "\n" + GOOD[:20], "line 3: it is not JSON"),
    "first.jsonl": (GOOD[:-2] + "\n" + GOOD, "line 1: it is not JSON"),
    "cut.json": (json.dumps(ROWS, indent=2)[:-1], "line 10: the list of rows does not end"),
    "list.json": (json.dumps([*ROWS, {"prompt": "a"}], indent=2), "line 14, row 4: a row needs messages"),
    "string.jsonl": (GOOD + '"text"', "line 2: a row must be an object"),
    "alpaca.jsonl": ('{"instruction": "a", "output": "b"}', "line 1: a row needs .* instruction, output"),
    "null.jsonl": (GOOD + '{"prompt": "a", "completion": null}', "line 2: a row needs .* values for prompt$"),
    "pairs.jsonl": ('{"prompt": "a", "chosen": "b", "rejected": "c"}', "line 1: .*huggingface:dpo"),
    "fraction.jsonl": ('{"prompt": "a", "completion": 1.50}', "line 1: completion must be text in quotes"),
    "half.jsonl": ('{"text": "a \\ud83d"}', "line 1: it has .* half of a character"),
    "role.jsonl": (chat(say("user", "a"), say("gpt", "b")), "line 1: message 2 has the role 'gpt'"),
    "unanswered.jsonl": (GOOD + chat(say("user", "a")), "line 2: it has no message from the assistant"),
    "content.jsonl": (
        chat(say("user", "a"), {"role": "assistant"}),
        "line 1: message 2 of messages has no content",
    ),
    "image.jsonl": (chat(say("user", [{"type": "image"}])), "line 1: .* a part that is not text"),
    "commas.csv": ('prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: it has 3 cells, and the header 2"),
    "quotes.csv": ('prompt,completion\na,b\nc,"d\ne,f\n', "line 3: its quotes do not pair up"),
    "titled.csv": ("My data\n" + table(), "line 1: the first line must name the columns"),
    "twice.csv": ("text,text\na,b\n", "line 1: two columns are called text"),
    "repr.csv": (table(rows=[([say("user", "a")], "b")]), "line 2: prompt is text that is not JSON"),
    "gap.parquet": (parquet([*ROWS, {"prompt": "a"}]), "row 4: a row needs"),
    "damaged.parquet": (parquet(ROWS)[:-9], "it cannot be read as Parquet"),
    "empty.jsonl": ("\n", "has no rows"),
    "sheet.xlsx": ("PK", "must be JSONL, JSON, Parquet or CSV"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_named_with_the_line_and_the_cause(name, load):
    content, words = REFUSED[name]
    with pytest.raises(UserError, match=f"{name}[,:]? {words}"):
        load(name, {name: content})


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("data/none.jsonl", "there is no data/none.jsonl"),
        ("*.csv", r"\*.csv has no JSONL"),
        ("splits", "holds both train.jsonl and test.jsonl"),
        ({"path": "a/b", "splt": "x"}, "has the key 'splt'"),
        ([], "give a file"),
    ],
)
def test_a_mistake_in_naming_the_data(data, words, load):
    with pytest.raises(UserError, match=words):
        load(data, {"splits/train.jsonl": GOOD, "splits/test.jsonl": GOOD})


def test_rows_that_lose_their_answer_are_counted_and_named(load, caplog):
    long = json.dumps({"prompt": "猫" * 40, "completion": "x"}) + "\n"
    cut = json.dumps({"text": "猫" * 40}) + "\n"
    assert len(load("a.jsonl", {"a.jsonl": GOOD + long + cut + long})) == 2
    assert "2 of 4 rows are left out" in caplog.text and "the first is a.jsonl, line 2" in caplog.text
    assert "1 of 4 rows are cut short at max_length (96)" in caplog.text
    with pytest.raises(UserError, match=r"no row has a token to learn within max_length \(96\)"):
        load("b.jsonl", {"b.jsonl": long})


def test_a_pairs_prompt_may_be_part_of_both_answers(load):
    asked, good, bad = [say("user", "a")], [say("assistant", "b")], [say("assistant", "c")]
    forms = [
        {"prompt": asked, "chosen": good, "rejected": bad},
        {"prompt": "a", "chosen": good, "rejected": bad},
        {"chosen": asked + good, "rejected": asked + bad},
        {"prompt": "a", "chosen": asked + good, "rejected": asked + bad},
        {"prompt": "the value", "chosen": " is", "rejected": " of"},
        {"chosen": "the value is", "rejected": "the value of"},
    ]
    samples = load("a.json", {"a.json": json.dumps(forms)}, "paired")
    assert samples[1:4] == [samples[0]] * 3 and samples[4] == samples[5]


@pytest.mark.parametrize("answer", ['[{"role": "CEO", "name": "Ann"}]', "[{'content': 'tea', 'grams': 5}]"])
def test_an_answer_that_is_a_list_of_other_things_than_messages_stays_text(answer, load, encoder):
    (((_, labels),),) = load("a.jsonl", {"a.jsonl": json.dumps({"prompt": "List:\n", "completion": answer})})
    assert encoder.pretrained.tokenizer.decode([t for t in labels if t >= 0]) == f"{answer}<|endoftext|>"
