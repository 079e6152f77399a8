"""Tells apart the errors of CUDA, its libraries, NCCL and gloo, which differ only in their text.

It imports no torch, since the launcher also reads what a process printed as it aborted.
"""

import re

from autostage.api.documents.reports import (
    BAD_NODE,
    BAD_SETUP,
    CUDA_ERROR,
    NCCL_ERROR,
    OUT_OF_MEMORY,
    PEER_LOST,
)
from autostage.api.errors import UserError

_MAX_TEXT_LENGTH = 480
_NCCL = r"NCCL [Ee]rror|NCCL communicator|nccl[A-Z]\w+(Error|Usage):|WorkNCCL\("
_CUDA = (
    r"CUDA (driver |runtime |unknown )?error|CUDA out of memory|Cuda failure|Triton Error \[CUDA\]"
    r"|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_|cu(DNN|FFT) error|cudaGetDeviceCount|CUDA driver (version|init)"
    r"|NVIDIA driver on your system is too old|NVRM: Xid|GPU has fallen off the bus"
)
_GLOO = r"gloo/|Gloo connectFullMesh|timeout caused pair closure"
_STORE = r"^Dist(Network|Store)Error"
_FROM_A_LIBRARY = re.compile("|".join((_NCCL, _CUDA, _GLOO, _STORE)))
_BOILERPLATE = re.compile(
    r"(Exception raised from |C\+\+ CapturedTraceback)(?s:.*)| \(run with NCCL_DEBUG=\w+ for details\)"
    r"|(Search for `cuda|CUDA kernel errors might|For debugging consider|Compile with `TORCH_USE_CUDA_DSA"
    r"|If reserved but unallocated|Please update your GPU driver).*"
)

LESS_MEMORY = (
    "on a cluster the next attempt is planned with more headroom; otherwise raise devices.min, pin "
    "parallelism.recompute to true, or shorten the samples"
)
_GPU_MEMORY = (OUT_OF_MEMORY, "out of GPU memory", f"{LESS_MEMORY}, and see that nothing else uses the GPU")
_LOST_LINK = (
    PEER_LOST,
    "the link to a peer broke",
    "if this repeats, check that the pods reach each other on every port, and which interfaces they use",
)

# (pattern, reason, what happened, remedy). The first match wins: NCCL's last error says more than its code.
_KINDS = [
    (
        r"Duplicate GPU detected|Multiple Ranks are using the same GPU",
        *(BAD_SETUP, "two ranks have the same GPU"),
        "give the job whole GPUs, not slices or shares of one, and leave CUDA_VISIBLE_DEVICES unset",
    ),
    (
        r"ibv_(reg_\w*mr\w*|create_(cq|qp)) failed",
        *(BAD_SETUP, "NCCL cannot register memory with the network card"),
        "lift the container's memlock limit or add the IPC_LOCK capability, and check the node's GPUDirect "
        "driver; NCCL_IB_DISABLE=1 trains over TCP",
    ),
    (
        r"(creating shared memory|failed to (extend|create shared memory)|Could not map).*/dev/shm",
        *(BAD_SETUP, "/dev/shm is too small for NCCL"),
        "mount a larger one, as with an emptyDir of medium Memory or `docker run --shm-size`",
    ),
    (
        r"no (socket |IP |usable listening )?interface found|Unable to find (address|interface) for"
        r"|Failed to initialize any NET plugin|network \w+ not found",
        *(BAD_SETUP, "no network interface is usable"),
        "set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to one that every pod has, and check NCCL_NET",
    ),
    (
        r"unsupported display driver|Driver/library version mismatch",
        *(BAD_NODE, "the node's NVIDIA kernel module and libraries do not match"),
        "restart the node, as after an upgrade of its driver, or cordon it",
    ),
    (
        r"driver on your system is too old|driver version is insufficient|unsupported toolchain"
        r"|forward compatibility was attempted|not supported in the installed CUDA driver",
        *(BAD_SETUP, "the NVIDIA driver does not suit this build of torch"),
        "upgrade the node's driver, or use a torch that was built for an older CUDA",
    ),
    (
        r"no kernel image is available|_STATUS_(NOT_SUPPORTED_)?ARCH_MISMATCH",
        *(BAD_SETUP, "the image has no kernels for this GPU"),
        "use a build of torch, and of any extension, that supports it, or select other nodes",
    ),
    (
        r"CUDA driver error: operation not supported",
        *(BAD_SETUP, "the GPU lacks a feature, as virtual ones may"),
        "set PYTORCH_CUDA_ALLOC_CONF to expandable_segments:False, or use a whole GPU",
    ),
    (
        r"uncorrectable (ECC|NVLink)|\bXid\b|fallen off the bus|GPU is lost|GPU requires reset"
        r"|over nvlink or a hardware error|system not yet initialized|busy or unavailable"
        r"|CUDA (error: )?unknown error|nvml\w+\(.*\) failed: Unknown Error|async fatal event:",
        *(BAD_NODE, "the node's hardware or driver failed"),
        "look for Xid errors in its kernel log, and cordon it until it has been reset or repaired",
    ),
    (
        r"Failed to (CUDA host alloc|malloc)|HOST_ALLOCATION_FAILED",
        *(OUT_OF_MEMORY, "out of host memory", "raise the trainer's memory in spec.template"),
    ),
    (
        r"out of memory|_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED|Failed to CUDA [cm]alloc"
        r"|NOT_INITIALIZED when calling `cublasCreate",
        *_GPU_MEMORY,
    ),
    (
        r"Failed to bind NVLink SHARP",
        *(BAD_NODE, "the node's NVSwitches failed"),
        "restart its Fabric Manager or cordon it; NCCL_NVLS_ENABLE=0 does without that feature",
    ),
    (
        r"device-side assert triggered|illegal (memory access|instruction)|misaligned address",
        *(CUDA_ERROR, "a GPU kernel failed"),
        "an index or a label out of range is the usual cause; CUDA_LAUNCH_BLOCKING=1 gives the exact line",
    ),
    (
        r"ncclRemoteError|remote process exited|collective operation timeout|retrieving ncclUniqueId"
        r"|Connection (closed|reset|refused|timed out)|connection abort|Broken pipe|No route to host"
        rf"|Network is unreachable|{_GLOO}|{_STORE}",
        *_LOST_LINK,
    ),
    (_NCCL, NCCL_ERROR, "NCCL failed", "NCCL_DEBUG=INFO puts the details into the log"),
    (_CUDA, CUDA_ERROR, "CUDA failed", "CUDA_LAUNCH_BLOCKING=1 gives the exact line"),
]


def library_text(text: str) -> str | None:
    """Shortens a CUDA, NCCL or gloo error to one line, or returns None for any other text.

    It keeps the end too, where NCCL puts the cause.
    """
    if not _FROM_A_LIBRARY.search(text):
        return None
    line, half = " ".join(_BOILERPLATE.sub("", text).split()).rstrip("."), _MAX_TEXT_LENGTH // 2
    return line if len(line) <= _MAX_TEXT_LENGTH else f"{line[:half]} ... {line[-half:]}"


def diagnose_text(text: str, where: str = "") -> UserError | None:
    """Returns the cause and remedy of a library's error text, or None. `details` holds the whole text."""
    if line := library_text(text):
        for pattern, reason, what, remedy in _KINDS:
            if re.search(pattern, text, re.IGNORECASE):
                return UserError(f"{what}{where}: {line}; {remedy}", reason, details=f"{text.strip()}\n")
    return None


def diagnose(error: BaseException, where: str = "") -> UserError | None:
    """Diagnoses this exception, not its causes. torch raises all library errors as kinds of RuntimeError."""
    if not isinstance(error, RuntimeError):
        return None
    return diagnose_text(f"{type(error).__name__}: {error}", where)


def is_lost_link(error: BaseException) -> bool:
    found = diagnose(error)
    return found is not None and found.reason == PEER_LOST
