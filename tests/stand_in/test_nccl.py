"""The stand-in's process group takes and refuses what NCCL does, and fails where NCCL would hang."""

import pytest
import torch
import torch.distributed as dist

from tests import gpus

pytestmark = pytest.mark.gpu
only_stand_in = pytest.mark.skipif(gpus.are_real(), reason="would hang NCCL, or needs the stand-in's counts")


def own(*shape, dtype=torch.float32):
    return torch.full(shape, dist.get_rank() + 1, dtype=dtype, device="cuda")


def taken_and_refused():
    for refused, words in [
        (torch.ones(2), "device type cpu"),
        (own(2, dtype=torch.int16), "not supported"),
        (own(2).to_sparse(), "sparse"),
        (own(4)[::2], "contiguous|dense"),
    ]:
        with pytest.raises(Exception, match=words):
            dist.all_reduce(refused)
    mean, gathered, first, second = own(4), [own(1), own(1)], own(1), own(1) * 10
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    dist.all_gather(gathered, own(1))
    move, peer = (dist.isend, 1) if dist.get_rank() == 0 else (dist.irecv, 0)
    for work in [move(first, peer, tag=dist.get_rank()), move(second, peer, tag=peer)]:
        work.wait()
    return torch.cat([mean[:1], *gathered, first, second]).tolist()


def test_tensors_are_checked_and_tags_ignored():
    assert gpus.call_on_ranks(2, taken_and_refused) == [[1.5, 1, 2, 1, 10]] * 2


def disagreeing():
    rank = dist.get_rank()
    for call in (
        lambda group: dist.all_reduce(own(1 + rank), group=group),
        lambda group: dist.broadcast(own(1), rank, group),
        lambda group: dist.send(own(1), 1 - rank, group),
        lambda group: (dist.send if rank else dist.recv)(own(1 + rank), 1 - rank, group),
    ):
        with pytest.raises(dist.DistBackendError, match=f"rank {rank} calls .*, and rank {1 - rank} calls"):
            call(dist.new_group())
    with pytest.raises(dist.DistBackendError, match=f"rank {rank} expects .*, and rank {1 - rank} sends"):
        dist.all_to_all_single(own(2 + 2 * rank), own(2 + 2 * rank), group=dist.new_group())


@only_stand_in
def test_ranks_that_disagree_fail():
    gpus.call_on_ranks(2, disagreeing)


def two_steps():
    weight = torch.nn.Parameter(own(6))
    optimizers = [torch.optim.SGD([weight]) for _ in range(2)]
    for _ in range(2):
        weight.sum().backward()
        dist.all_reduce(weight.grad)
        dist.reduce_scatter(own(5, dtype=torch.bfloat16), [own(5, dtype=torch.bfloat16)] * 3)
        for optimizer in optimizers:
            optimizer.step()


@only_stand_in
def test_bytes_are_counted_by_rank_and_step():
    with gpus.recording() as recorded:
        gpus.call_on_ranks(3, two_steps)
    expected = {("all_reduce", "float32"): 2 * 2 * 2 * 4, ("reduce_scatter", "bfloat16"): 2 * 5 * 2}
    assert recorded.where(rank=2, step=1).sent_bytes() == expected


def exchanging():
    """In the uneven exchange, rank r sends r * p rows to rank p."""
    rank, rows = dist.get_rank(), [dist.get_rank() * peer for peer in range(3)]
    even, uneven, around = own(3), own(sum(rows), 2, dtype=torch.bfloat16), [own(4), own(1)]
    dist.all_to_all_single(even, own(3))
    works = [dist.all_to_all_single(uneven, uneven.clone(), rows, rows, async_op=True)]
    sends = [dist.P2POp(dist.isend, each.clone(), (rank + 1) % 3) for each in around]
    works += dist.batch_isend_irecv(sends + [dist.P2POp(dist.irecv, each, (rank - 1) % 3) for each in around])
    for work in works:
        work.wait()
    return even.tolist(), uneven[:, 0].tolist(), torch.cat(around).unique().tolist()


def test_all_to_all_and_a_ring_deliver_and_count_what_leaves_each_rank():
    with gpus.recording() as recorded:
        results = gpus.call_on_ranks(3, exchanging)
    assert results == [
        ([1, 2, 3], [], [3]),
        ([1, 2, 3], [2, 3, 3], [1]),
        ([1, 2, 3], [2, 2, 3, 3, 3, 3], [2]),
    ]
    expected = {("all_to_all", "float32"): 8, ("all_to_all", "bfloat16"): 8, ("send", "float32"): 20}
    assert recorded is None or recorded.where(rank=2).sent_bytes() == expected
