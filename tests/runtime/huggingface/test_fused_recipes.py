"""The recipes' losses and logged values need no whole logits."""

import pytest

from autostage.runtime.capture.program import shape_of, value
from autostage.runtime.huggingface import dpo, sft
from tests.runtime.capture.test_fusion import checked, kinds
from tests.runtime.huggingface import tiny


@pytest.mark.parametrize(
    ("recipe", "rows", "options", "heads"),
    [
        (sft, "messages", {}, 1),
        pytest.param(sft, "text", {"lora": {"r": 2}}, 1, marks=pytest.mark.slow),
        pytest.param(dpo, "chat pairs", {}, 2, marks=pytest.mark.slow),
    ],
    ids=["sft", "sft with LoRA", "dpo"],
)
def test_each_model_multiplies_by_its_head_once(recipe, rows, options, heads, model, cache, tmp_path):
    program = checked(recipe(model, tiny.write(tmp_path / "a.jsonl", tiny.rows(rows, 8)), **options))
    assert kinds(program)["head_loss"] == heads
    assert not [op for op in program.ops if hasattr(value(op), "shape") and 500 in shape_of(op)]
