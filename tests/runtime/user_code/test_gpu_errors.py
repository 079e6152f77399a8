"""CUDA's and NCCL's errors keep their text and get their own reasons, wherever they surface."""

import pytest
import torch

from autostage.api.documents.reports import MAX_MESSAGE_LENGTH
from autostage.api.errors import UserError
from autostage.runtime.launcher.child import explain
from autostage.runtime.user_code.frames import blame_user, summary
from tests.runtime import harness
from tests.runtime.jobs.gpu_errors import cuda, nccl

NCCL_OOM = nccl("ncclUnhandledCudaError", "Cuda failure 2 'out of memory'")
REMOTE = nccl("ncclRemoteError", "socketProgress: Connection closed by remote peer b<45074>")
SHM = "Error while {} shared memory segment /dev/shm/nccl-x (size 9637888)"
ECC = cuda("uncorrectable ECC error encountered")
TEXTS = {
    "OutOfMemory": [
        NCCL_OOM,
        nccl("ncclUnhandledCudaError", "Failed to CUDA calloc 10485760 bytes"),
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        cuda("out of memory"),
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "Triton Error [CUDA]: out of memory",
    ],
    "BadNode": [
        ECC,
        cuda("system has unsupported display driver / cuda driver combination"),
        nccl("ncclSystemError", "nvmlInit_v2() failed: Driver/library version mismatch"),
        cuda("uncorrectable NVLink error detected during the execution"),
        cuda("Invalid access of peer GPU memory over nvlink or a hardware error"),
        nccl("ncclUnhandledCudaError", "Cuda failure 802 'system not yet initialized'"),
        nccl("ncclSystemError", "nvmlDeviceGetHandleByIndex(3) failed: GPU is lost"),
    ],
    "BadSetup": [
        nccl("ncclInvalidUsage", "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1b000"),
        nccl("ncclSystemError", "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"),
        nccl("ncclSystemError", SHM.format("creating")),
        nccl("ncclInternalError", "Bootstrap : no socket interface found"),
        nccl("ncclUnhandledCudaError", "Cuda failure 'CUDA driver version is insufficient for CUDA runtime'"),
        "[enforce fail at gloo/transport/tcp/device.cc:84] ifa != nullptr. Unable to find address for: eth9",
        "The NVIDIA driver on your system is too old (found version 12040)",
        cuda("no kernel image is available for execution on the device"),
    ],
    "PeerLost": [
        REMOTE,
        nccl("ncclSystemError", "ncclOsSocketProgressOpt: Call to recv from b failed : Broken pipe"),
        "[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:7",
    ],
    "CudaError": [
        cuda("device-side assert triggered"),
        cuda("an illegal memory access was encountered"),
        "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`",
    ],
    "NcclError": [nccl("ncclSystemError", SHM.format("attaching to"))],
    "UserCodeError": ["the download timed out", "Connection reset by peer", "our cache is out of memory"],
}


def explained(error, wrap=lambda error: error):
    try:
        try:
            with blame_user("the loss"):
                raise error
        except UserError as blamed:
            raise wrap(blamed)  # noqa: B904
    except Exception as outer:
        return explain(outer)


@pytest.mark.parametrize("reason", TEXTS)
def test_each_kind_has_its_reason_and_keeps_its_text(reason):
    for text in TEXTS[reason]:
        cause = text.rpartition("Last error:\n")[2].splitlines()[0]
        found = explained(RuntimeError(text))
        assert found.reason == reason, text
        assert cause in found.message and "test_gpu_errors.py" in found.message
        assert "TORCH_USE_CUDA_DSA" not in found.message and len(found.message) < MAX_MESSAGE_LENGTH


def test_neither_a_wrapper_nor_a_later_error_hides_the_gpus():
    blamed = UserError("the forward pass failed", "UserCodeError")
    blamed.__cause__ = RuntimeError(ECC)
    assert explain(blamed).reason == "BadNode"
    assert explained(RuntimeError(ECC), lambda _: RuntimeError(REMOTE)).reason == "BadNode"
    assert explained(torch.OutOfMemoryError("none left")).reason == "OutOfMemory"


def test_a_long_text_keeps_its_last_error():
    text = nccl("ncclInternalError", "the cause").replace("\nLast", f" {'padding ' * 99}\n\nLast")
    assert summary(RuntimeError(text)).endswith("Last error: the cause")


ECHO = nccl("ncclInternalError", "Message truncated")
GANGS = {
    "echoes": ([(0, "nccl", NCCL_OOM, 0.3), (1, "nccl", ECHO, 0)], "OutOfMemory", "rank 0 .*Cuda failure 2"),
    "aborts": ([(0, "abort", REMOTE, 0), (1, "abort", ECC, 0)], "BadNode", "rank 1 .*uncorrectable ECC"),
    "a send": ([(1, "warn", "Cuda failure 2 'out of memory'", 0)], "OutOfMemory", "rank 1 .*Cuda failure 2"),
    "a link": ([(1, "nccl", REMOTE, 0)], "PeerLost", "closed by remote peer b"),
    "the user's": ([(1, "raise", "it timed out", 0)], "UserCodeError", "it timed out"),
}


@pytest.mark.parametrize(
    ("case", "device"),
    [
        pytest.param("echoes", "gpu", marks=pytest.mark.gpu),
        pytest.param("aborts", "gpu", marks=pytest.mark.gpu),
        ("a send", "cpu"),
        pytest.param("a link", "cpu", marks=pytest.mark.slow),
        pytest.param("the user's", "cpu", marks=pytest.mark.slow),
    ],
)
def test_a_gang_reports_the_cause_and_not_its_echo(case, device, tmp_path):
    acts, reason, words = GANGS[case]
    with pytest.raises(UserError, match=words) as raised:
        harness.train(harness.job("gpu_errors:failing", {"acts": acts}, replicas=2, device=device), tmp_path)
    assert raised.value.reason == reason
