"""transformers' mixtures run their experts as one op, which gives the module's loss and gradients."""

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from autostage.runtime.capture.fusion.experts_weights import divisible_experts
from autostage.runtime.capture.program import kind
from tests.runtime.capture.test_fusion import checked, kinds
from tests.runtime.jobs.mixtures import FAMILIES, mixture

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "options",
    [
        {"family": "gpt_oss"},
        *(pytest.param({"family": family}, marks=SLOW) for family in FAMILIES if family != "gpt_oss"),
        pytest.param({"settings": {"hidden_act": "gelu_new"}}, marks=SLOW),
        pytest.param({"settings": {"hidden_act": "relu2"}, "lora": "attention"}, marks=SLOW),
    ],
    ids=str,
)
def test_the_experts_are_one_op_whose_weights_ranks_can_divide(options):
    program = checked(mixture(layers=1, **options))
    assert len(divisible_experts(program)) == 1
    assert not {"sort", "histc", "index_copy_"} & {
        kind(node) for node in program.ops if "experts" in str(node.meta.get("nn_module_stack"))
    }


@SLOW
@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
def test_in_bf16(stored):
    assert kinds(checked(mixture(layers=1, stored=stored), "bf16", "gpu"))["routed_experts"] == 1


@SLOW
def test_adapted_experts_are_fused_but_stay_whole():
    program = checked(mixture(layers=1, lora="experts"))
    assert kinds(program)["routed_experts"] == 1
    assert not divisible_experts(program)


@SLOW
def test_a_gate_that_compares_rows_stays_as_it_is_traced(monkeypatch):
    def gate(self, hidden):
        return torch.mul(*(hidden - hidden.mean(0)).chunk(2, -1))

    monkeypatch.setattr(MixtralExperts, "_apply_gate", gate)
    assert not kinds(checked(mixture("mixtral", layers=1)))["routed_experts"]
