"""Published architectures with random weights and data, as jobs on H100 nodes."""

from pathlib import Path
from typing import Any, NamedTuple

from autostage.api.documents.assignment import Assignment
from autostage.api.hardware.topology import Topology
from autostage.api.resources.job import JobSpec
from benchmarks.suite.clusters import DGX_H100, NDR
from benchmarks.suite.models import Model
from tests.stand_in.rehearsal import Case

_ROOT = Path(__file__).parents[2]


class Entry(NamedTuple):
    """A model, and the number of GPUs that it is planned for."""

    model: Model
    devices: int


def _decoder(
    layers: int, width: int, inner: int, heads: int, vocabulary: int, **others: Any
) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
        **others,
    }


_T5_11B = {"num_layers": 24, "d_model": 1024, "d_ff": 65536, "d_kv": 128, "num_heads": 128}
_VIT_HUGE = {
    "num_hidden_layers": 32,
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_attention_heads": 16,
}
ENTRIES = {
    "llama-3-8b": Entry(Model("LlamaForCausalLM", _decoder(32, 4096, 14336, 32, 128256), 128, 4096), 8),
    "llama-3-70b": Entry(Model("LlamaForCausalLM", _decoder(80, 8192, 28672, 64, 128256), 256, 4096), 64),
    "mixtral-8x7b": Entry(
        Model("MixtralForCausalLM", _decoder(32, 4096, 14336, 32, 32000, num_local_experts=8), 128, 4096), 32
    ),
    "t5-11b": Entry(
        Model("T5ForConditionalGeneration", _T5_11B | {"decoder_start_token_id": 0}, 128, 512, 128), 8
    ),
    "vit-huge": Entry(
        Model("ViTForImageClassification", _VIT_HUGE | {"patch_size": 14, "num_labels": 1000}, 1024, 224), 8
    ),
}


def case_of(
    model: Model, devices: int, precision: str = "bf16", params: dict[str, Any] | None = None, **pins: Any
) -> Case:
    """On exactly so many GPUs. `params` are further arguments of `training`."""
    described = {name: value for name, value in model._asdict().items() if name != "batch"}
    spec = JobSpec.model_validate(
        {
            "entrypoint": f"{__name__}:training",
            "params": described | (params or {}),
            "training": {"steps": 2, "globalBatchSize": model.batch, "precision": precision},
            "devices": {"min": devices, "max": devices},
            "parallelism": pins,
        }
    )
    nodes = [DGX_H100.node(f"h100-{index}", NDR) for index in range(-(-devices // DGX_H100.gpus))]
    return Case(
        assignment=Assignment(name="rehearsal", spec=spec, code_dirs=[str(_ROOT)]),
        topology=Topology(device_type="gpu", nodes=nodes),
    )


def training(
    architecture: str,
    config: dict[str, Any],
    length: int,
    target_length: int | None = None,
    padded: bool = False,
    trained: str = "",
    optimizer: str = "AdamW",
):
    """Only the weights whose names contain `trained` learn."""
    import torch
    import transformers

    from autostage.runtime import Training

    kind = getattr(transformers, architecture)

    def model():
        built = kind(kind.config_class(**config))
        for name, weight in built.named_parameters():
            weight.requires_grad_(trained in name)
        return built

    if kind.main_input_name == "pixel_values":
        sample = {"pixel_values": torch.ones(3, length, length), "labels": torch.tensor(0)}
    else:
        sample = {"input_ids": torch.arange(length), "labels": torch.arange(target_length or length)}
        if padded:
            sample["attention_mask"] = (torch.arange(length) >= length // 8).long()
    return Training(model, [sample] * 4096, lambda named: getattr(torch.optim, optimizer)(named, lr=1e-5))
