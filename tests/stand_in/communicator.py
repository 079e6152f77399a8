"""The "nccl" backend: gloo moves the bytes, in NCCL's order.

NCCL has no tags. A group's collectives run one after another, and so do the transfers between two ranks, in
both directions together. Ranks that disagree about what comes next would hang or mix up their data. Here they
tell each other first, and fail.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import torch
import torch.distributed as dist

_DESCRIPTION_BYTES = 128
_DESCRIPTIONS, _DATA, _BATCHED_DATA = range(3)
"""gloo's tags. A batched transfer meets only a batched one, as NCCL gives them another communicator."""
_PEER_LOST = (
    "NCCL error: remote process exited or there was a network error, NCCL version 2.29.7\n"
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting "
    "prematurely.\nLast error:\n"
)
_MISUSE = "NCCL error: invalid usage, NCCL version 2.29.7\nncclInvalidUsage: "


class Mismatch(Exception):
    pass


class _Stream:
    """Runs jobs in order, without holding up the caller. After one has failed, all fail."""

    def __init__(self) -> None:
        self._jobs = queue.Queue()
        self._thread: threading.Thread | None = None
        self._error: str | None = None

    def submit(self, job: Callable[[], None], results: Sequence[torch.Tensor], blocking: bool):
        work = torch.ops.stand_in.begin_work(results)
        if blocking:
            self._jobs.join()
            self._run(job, work)
            dist.Work.unbox(work).wait()
            return work
        if not self._thread:
            self._thread = threading.Thread(target=self._serve, name="stand-in NCCL", daemon=True)
            self._thread.start()
        self._jobs.put((job, work))
        return work

    def _serve(self) -> None:
        while True:
            self._run(*self._jobs.get())
            self._jobs.task_done()

    def _run(self, job: Callable[[], None], work) -> None:
        try:
            if not self._error:
                job()
        except Exception as error:
            self._error = (_PEER_LOST if "gloo/transport" in str(error) else _MISUSE) + str(error)
        torch.ops.stand_in.end_work(work, self._error)


class Communicator(dist.ProcessGroupGloo):
    """Takes the place of `ProcessGroupNCCL`."""

    class Options(SimpleNamespace):
        pass

    supports_coalescing = True
    _living: dict[str, "Communicator"] = {}
    """torch keeps only the C++ part of a backend alive."""

    def __init__(self, store: dist.Store, rank: int, size: int, options: Options) -> None:
        if not torch.cuda.is_available():
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        super().__init__(store, rank, size, options._timeout)
        self._living[options.group_name] = self
        self.on_host = dist.ProcessGroup(store, rank, size)
        self.on_host._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self)
        self._streams: dict[int | None, _Stream] = {}
        """By peer. The one under None is the whole group's."""
        self.batch: list[tuple[str, torch.Tensor, int]] | None = None

    def collective(self, description: str, job: Callable[[], None], results, asynchronous: bool):
        def checked() -> None:
            everyone = [_encoded("") for _ in range(self.size())]
            self.allgather([everyone], [_encoded(description)]).wait()
            for rank, theirs in enumerate(map(_decoded, everyone)):
                if theirs != description:
                    raise Mismatch(f"rank {self.rank()} calls {description}, and rank {rank} calls {theirs}")
            job()

        return self._submit(None, checked, results, asynchronous)

    def transfer(self, verb: str, data: torch.Tensor, peer: int, results):
        """`verb` is send or recv, and `data` the bytes on the host."""
        if self.batch is not None:
            self.batch.append((verb, data, peer))
            return _Stream().submit(lambda: None, results, blocking=True)
        own, fitting = (
            f"{each} of {data.nbytes} bytes" for each in (verb, {"send": "recv"}.get(verb, "send"))
        )

        def checked() -> None:
            theirs = _encoded("")
            told = self.send([_encoded(own)], peer, _DESCRIPTIONS)
            self.recv([theirs], peer, _DESCRIPTIONS).wait()
            told.wait()
            if _decoded(theirs) != fitting:
                raise Mismatch(f"rank {self.rank()} calls {own}, and rank {peer} calls {_decoded(theirs)}")
            getattr(self, verb)([data], peer, _DATA).wait()

        return self._submit(peer, checked, results, asynchronous=True)

    def end_batch(self) -> dist.Work:
        batch, self.batch = self.batch, None
        sends, receives = ([each[1:] for each in batch if each[0] == verb] for verb in ("send", "recv"))
        return dist.Work.unbox(self._submit(None, lambda: self._exchange(sends, receives), [], True))

    def all_to_all(self, sent: list[torch.Tensor], received: list[torch.Tensor]) -> None:
        """Takes the bytes for and from each rank."""
        self._exchange(*([(data, peer) for peer, data in enumerate(side)] for side in (sent, received)))

    def _exchange(self, sends: list[tuple[torch.Tensor, int]], receives: list[tuple[torch.Tensor, int]]):
        """Moves (bytes, peer) all at once. Those between two ranks are paired in order."""
        sizes = [(torch.tensor([len(data)]), peer) for data, peer in sends]
        theirs = [(torch.tensor([0]), peer) for _, peer in receives]
        self._move(sizes, theirs)
        for (data, peer), (size, _) in zip(receives, theirs, strict=True):
            if size != len(data):
                raise Mismatch(
                    f"rank {self.rank()} expects {len(data)} bytes, and rank {peer} sends {size[0]}"
                )
        self._move(sends, receives)

    def _move(self, sends, receives) -> None:
        to_self = (data for data, peer in sends if peer == self.rank())
        for data in (data for data, peer in receives if peer == self.rank()):
            data.copy_(next(to_self))
        works = [
            start([data], peer, _BATCHED_DATA)
            for start, transfers in ((self.send, sends), (self.recv, receives))
            for data, peer in transfers
            if peer != self.rank() and len(data)
        ]
        for work in works:
            work.wait()

    def _submit(self, peer: int | None, job: Callable[[], None], results, asynchronous: bool):
        """NCCL connects on first use, which holds the caller until the others have come."""
        connected = peer in self._streams
        if not connected:
            self._streams[peer] = _Stream()
        return self._streams[peer].submit(job, results, blocking=not (asynchronous and connected))


def _encoded(description: str) -> torch.Tensor:
    return torch.frombuffer(
        bytearray(description.ljust(_DESCRIPTION_BYTES)[:_DESCRIPTION_BYTES], "ascii"), dtype=torch.uint8
    )


def _decoded(description: torch.Tensor) -> str:
    return bytes(description.tolist()).decode().rstrip()
