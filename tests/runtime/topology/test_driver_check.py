"""What a rank or a local run says of a GPU that its torch cannot use."""

import pytest
import torch

from autostage.api.errors import UserError
from autostage.runtime.cuda import build
from autostage.runtime.cuda.build import this_build
from autostage.runtime.cuda.gpus import require_usable


@pytest.fixture(autouse=True)
def cuda_13(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: "sm_75 sm_90 compute_120", raising=False)
    monkeypatch.setattr(build, "_COMPATIBILITY_FOLDER", tmp_path)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)


def test_a_driver_that_is_too_old_is_named_with_the_one_needed(driver, monkeypatch):
    def refuse(_):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    driver([["X"]])
    monkeypatch.setattr(torch.cuda, "get_device_capability", refuse)
    with pytest.raises(UserError, match=r"550.144.03 is too old for CUDA 13.0, which needs 580") as raised:
        require_usable(0)
    assert raised.value.reason == "BadSetup"


def test_a_gpu_without_kernels_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (7, 0)].__getitem__)
    require_usable(0)
    with pytest.raises(UserError, match=r"GPU 1: .*no kernels for compute capability 7.0"):
        require_usable(1)


def test_an_image_with_forward_compatibility_asks_for_no_driver(tmp_path):
    assert this_build().version == "13.0"
    (tmp_path / "libcuda.so.580.95.05").touch()
    assert (this_build().version, this_build().architectures[1]) == (None, "sm_90")
