"""Traces a model with the product's tracer, without weights, and keeps its graph between runs."""

import hashlib
import os
import sys
from pathlib import Path

from autostage.api.documents.graph import Graph
from benchmarks.suite.models import Model


def graph_file(name: str, model: Model, retrace: bool = False) -> Path:
    """Holds `Graph.pack()`. A change to the model is noticed; one to the tracer needs `retrace`."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autostage" / "graphs"
    file = cache / f"{name}-{hashlib.sha256(repr(model).encode()).hexdigest()[:8]}.graph"
    if retrace or not file.exists():
        print(f"Tracing {name} into {file}", file=sys.stderr)
        cache.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}")
        partial.write_text(_trace(model).pack())
        partial.replace(file)
    return file


def graph_of(name: str, model: Model) -> Graph:
    return Graph.unpack(graph_file(name, model).read_text())


def _trace(model: Model) -> Graph:
    # Imported late, so that a run from the cache needs neither their seconds nor their memory.
    import torch
    import transformers

    from autostage.runtime import Training
    from autostage.runtime.tracer.trace import trace

    architecture = getattr(transformers, model.architecture)
    config = architecture.config_class(**model.config)
    if architecture.main_input_name == "pixel_values":
        sample = {"pixel_values": torch.ones(3, model.length, model.length), "labels": torch.tensor(0)}
    else:
        sample = {
            "input_ids": torch.arange(model.length),
            "labels": torch.arange(model.target_length or model.length),
        }
    training = Training(lambda: architecture(config), [sample] * model.batch, torch.optim.AdamW)
    return trace(training, model.spec(devices=8))
