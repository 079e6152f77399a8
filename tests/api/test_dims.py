import numpy as np
import pytest

from autostage.api.dims import ParallelDims, Position

DIMS = [ParallelDims(), ParallelDims(4), ParallelDims(1, 3), ParallelDims(2, 3, 4), ParallelDims(3, 1, 2, 2)]


def mesh(dims):
    """Laid out as torch's `init_device_mesh` does."""
    return np.arange(np.prod(dims)).reshape(dims)


@pytest.mark.parametrize("dims", DIMS)
def test_ranks_lie_as_in_a_device_mesh(dims):
    assert dims.devices == mesh(dims).size
    for position, rank in np.ndenumerate(mesh(dims)):
        assert dims.rank(*position) == rank
        assert dims.position(int(rank)) == position
        assert dims.peer(int(rank), stage=0) == mesh(dims)[0, *position[1:]]
    for stage in range(dims.stages):
        assert list(dims.ranks_of_stage(stage)) == mesh(dims)[stage].ravel().tolist()
        assert dims.devices_per_stage == mesh(dims)[stage].size


@pytest.mark.parametrize("dims", DIMS)
def test_groups_run_along_their_axes(dims):
    for at, axis in enumerate(Position._fields):
        assert dims.groups(axis) == np.moveaxis(mesh(dims), at, -1).reshape(-1, dims[at]).tolist()
    assert dims.groups("replica", "context", "tensor") == mesh(dims).reshape(dims.stages, -1).tolist()


def test_only_replicas_leave_the_model_whole():
    assert [dims.splits_model for dims in DIMS] == [False, True, False, True, True]


def test_gradient_groups_stay_at_one_stage_and_tensor_index():
    dims = ParallelDims(stages=1, replicas=2, context=2, tensor=2)
    assert dims.gradient_groups(2) == [[0, 2], [4, 6], [1, 3], [5, 7]]
    assert dims.gradient_groups(2, stride=2) == [[0, 4], [2, 6], [1, 5], [3, 7]]
