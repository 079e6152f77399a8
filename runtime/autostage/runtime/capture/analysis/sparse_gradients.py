"""Finds the weights that may get sparse gradients, which neither DDP nor sharding takes."""

from types import CodeType

from torch import nn

from autostage.runtime.capture.program import Program, arguments, kind
from autostage.runtime.user_code.references import user_codes

_LOOK_UPS = {"embedding", "embedding_bag", "gather"}
_KEYWORDS = {"sparse", "sparse_grad"}


def sparse_weights(model: nn.Module, program: Program | None) -> set[str]:
    embeddings = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse)
    sparse = {embedding.weight for embedding in embeddings}
    names = {name for name, weight in model.named_parameters() if weight in sparse and weight.requires_grad}
    if program is None:
        return names
    for op in (op for op in program.ops if kind(op) in _LOOK_UPS):
        table, given = op.all_input_nodes[0], arguments(op)
        if table in program.trainable and any(map(given.get, _KEYWORDS)):
            names.add(program.state[table])
    return names


def may_make_sparse_gradients(model: nn.Module, loss: object) -> bool:
    """Whether the code of a model without a graph may produce a sparse gradient.

    Any pass may be the first to do so, and for any weight, so the bytecode is searched.
    """
    classes = {type(module) for module in model.modules()}
    return any(map(_asks_for_sparse, user_codes([*classes, loss])))


def _asks_for_sparse(code: CodeType) -> bool:
    if code.co_name == "backward" and not {"sparse_coo_tensor", "to_sparse"}.isdisjoint(code.co_names):
        return True
    words = (word for each in code.co_consts for word in (each if type(each) is tuple else [each]))
    return not _LOOK_UPS.isdisjoint(code.co_names) and not _KEYWORDS.isdisjoint(words)
