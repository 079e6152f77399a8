"""The CUDA kernels of torch's collectives: NCCL's checks of their tensors, and the count of their bytes."""

import math
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.stand_in import events
from tests.stand_in.communicator import Communicator

_CUDA = torch.device("cuda")
_DTYPES = {
    *(torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2),
}
_COLLECTIVES = {
    "all_reduce": ("allreduce_", "allreduce_coalesced_"),
    "all_gather": ("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
    "reduce_scatter": ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    "all_to_all": ("alltoall_", "alltoall_base_"),
    **{name: (f"{name}_",) for name in ("broadcast", "reduce", "gather", "scatter", "recv")},
    **{name: (name,) for name in ("send", "barrier")},
}
"""c10d's ops, by the name under which they are counted."""
_REDUCTIONS = {int(value): name for name, value in dist.ReduceOp.RedOpType.__members__.items()}


class _Call:
    """One call of a c10d op. Its tensors come before the group: outputs first, and inputs last."""

    def __init__(self, name: str, op: torch._ops.OpOverload, values: tuple) -> None:
        self._name, self._op = name, op
        self._arguments = {each.name: each.default_value for each in op._schema.arguments}
        self._arguments.update(zip(self._arguments, values, strict=False))
        names = list(self._arguments)
        self._operands = names[: names.index("process_group")]
        self._outputs, self._inputs = (tree_leaves(self._arguments[self._operands[end]]) for end in (0, -1))
        self._tensors = self._outputs + self._inputs
        self._group = dist.ProcessGroup.unbox(self._arguments["process_group"])
        self._backend = self._group._get_backend(_CUDA)

    def run(self):
        work = self._over_nccl() if isinstance(self._backend, Communicator) else self._over_another_backend()
        return (self._arguments[self._operands[0]], work) if len(self._op._schema.returns) == 2 else work

    def _over_another_backend(self):
        """gloo takes CUDA tensors for its collectives, which it copies to the host and back."""
        if self._name in ("send", "recv") and isinstance(self._backend, dist.ProcessGroupGloo):
            raise RuntimeError("gloo cannot send or receive a CUDA tensor: Bad address")
        events.record("sync", f"{self._name} on the host", self._tensors[0].device.index)
        _wait(self._op(**tree_map_only(torch.Tensor, torch.ops.stand_in.host_alias, self._arguments)))
        work = torch.ops.stand_in.begin_work(self._outputs)
        torch.ops.stand_in.end_work(work, None)
        return work

    def _over_nccl(self):
        self._check_tensors()
        self._count()
        if self._name in ("send", "recv"):
            peer = self._arguments["dst" if self._name == "send" else "src"]
            data = _flat_on_host(self._tensors[0]).view(torch.uint8)
            return self._backend.transfer(self._name, data, peer, self._outputs)
        job = self._all_to_all_job() if self._name == "all_to_all" else self._job()
        return self._backend.collective(self._description(), job, self._outputs, self._arguments["async_op"])

    def _parts(self, side: str) -> list[torch.Tensor]:
        """Returns an all-to-all's "input" or "output" for each rank, flat and on the host."""
        tensors, size = self._inputs if side == "input" else self._outputs, self._group.size()
        if (splits := self._arguments.get(f"{side}_split_sizes")) is None:
            return [_flat_on_host(tensor) for tensor in tensors]
        rows, *row = tensors[0].shape
        if not splits and rows % size:
            raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
        splits = splits or [rows // size] * size
        if len(splits) != size or sum(splits) != rows:
            raise RuntimeError("Split sizes don't match the group size and the total dim 0 size")
        return list(_flat_on_host(tensors[0]).split([each * math.prod(row) for each in splits]))

    def _all_to_all_job(self):
        sent, received = ([part.view(torch.uint8) for part in self._parts(s)] for s in ("input", "output"))
        return partial(self._backend.all_to_all, sent, received)

    def _check_tensors(self) -> None:
        for tensor in self._tensors:
            if tensor.is_sparse and self._name == "all_reduce":
                raise RuntimeError(
                    "NCCL does not support all_reduce with sparse tensors. Please use dense tensors."
                )
            if tensor.is_sparse or not tensor.is_cuda:
                raise ValueError("Tensors must be CUDA and dense")
            if tensor.device != self._tensors[0].device:
                raise ValueError("Tensors must be on the same device")
            if tensor.dtype.to_real() not in _DTYPES:
                raise TypeError(
                    f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}"
                )
            if not _is_contiguous(tensor):
                raise ValueError("Tensors must be contiguous")
        if len({tensor.dtype for tensor in self._tensors}) > 1:
            raise TypeError("output tensor must have the same type as input tensor")

    def _count(self) -> None:
        first, size = self._tensors[0], self._group.size()
        if self._name == "barrier":
            events.record("sync", "barrier", first.device.index)
            return
        payload = max(sum(tensor.nbytes for tensor in side) for side in (self._outputs, self._inputs))
        root, others = self._arguments.get("root_rank"), (size - 1) / size
        share = {
            "send": 1,
            "recv": 0,
            "all_reduce": 2 * others,
            "broadcast": (self._group.rank() + 1) % size != root,  # The ring ends before the root.
            "reduce": self._group.rank() != root,
            "gather": self._group.rank() != root,
            "scatter": others * (self._group.rank() == root),
        }.get(self._name, others)
        sizes = {"payload_bytes": payload, "sent_bytes": round(share * payload)}
        if self._name == "all_to_all":
            parts = self._parts("input")
            sizes["sent_bytes"] = sum(part.nbytes for part in parts) - parts[self._group.rank()].nbytes
        events.record("transfer", self._name, first.device.index, dtype=_dtype_name(first), **sizes)

    def _description(self) -> str:
        """What all ranks must agree on."""
        words = [self._name, _dtype_name(self._tensors[0])]
        if self._name != "all_to_all":
            side = self._inputs if self._name == "gather" else self._outputs
            words.append(f"x {sum(tensor.numel() for tensor in side)}")
        if "reduce_op" in self._arguments:
            words.append(_REDUCTIONS[self._arguments["reduce_op"].op()])
        if "root_rank" in self._arguments:
            words.append(f"at rank {self._arguments['root_rank']}")
        return " ".join(words)

    def _job(self):
        """NCCL sees memory and no shapes, while gloo compares shapes."""
        arguments = tree_map_only(torch.Tensor, _flat_on_host, self._arguments)
        arguments["process_group"] = self._backend.on_host.boxed()
        reduction = _REDUCTIONS[arguments["reduce_op"].op()] if "reduce_op" in arguments else None
        factor = 1 / self._group.size() if reduction == "AVG" else None
        if reduction == "PREMUL_SUM":
            factor = torch.ops.stand_in.premul_factor(arguments["reduce_op"])

        def job() -> None:
            if factor is not None:  # NCCL scales each rank's part before it adds them, for a mean too.
                inputs = self._operands[-1]
                scale = torch.Tensor.mul_ if len(self._operands) == 1 else torch.mul
                arguments[inputs] = tree_map_only(
                    torch.Tensor, lambda part: scale(part, factor), arguments[inputs]
                )
                arguments["reduce_op"] = torch.classes.c10d.ReduceOp()
            _wait(self._op(**arguments))

        return job


def _wait(result) -> None:
    work = result[1] if isinstance(result, tuple) else result
    if work is not None:
        dist.Work.unbox(work).wait()


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _is_contiguous(tensor: torch.Tensor) -> bool:
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return any(tensor.is_contiguous(memory_format=each) for each in formats)


def _flat_on_host(tensor: torch.Tensor) -> torch.Tensor:
    return torch.ops.stand_in.host_alias(tensor).as_strided((tensor.numel(),), (1,))


def _kernel(name: str, op: torch._ops.OpOverload, *values):
    with torch._C._DisableTorchDispatch():
        return _Call(name, op, values).run()


def install(library: torch.library.Library) -> None:
    for name, ops in _COLLECTIVES.items():
        for op in (getattr(torch.ops.c10d, each).default for each in ops):
            for key in ("CUDA", "SparseCUDA"):
                library.impl(op, partial(_kernel, name, op), key, allow_override=True)
    vars(dist.distributed_c10d).update(
        ProcessGroupNCCL=Communicator, _NCCL_AVAILABLE=True, default_pg_nccl_timeout=timedelta(minutes=10)
    )
    dist.ProcessGroupNCCL = Communicator
    dist.ProcessGroup._start_coalescing = lambda group, device: setattr(
        group._get_backend(device), "batch", []
    )
    dist.ProcessGroup._end_coalescing = lambda group, device: group._get_backend(device).end_batch()
    dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP has no timer for this device.
