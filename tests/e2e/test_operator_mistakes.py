"""A user's mistakes, made in real pods: each gives one message in `kubectl describe` and holds no devices."""

from collections.abc import Iterator

import pytest

from tests.cluster import Cluster
from tests.operator.driving import await_phase, condition, holding
from tests.operator.fixtures import Object, manifest, template

CODE = """
import torch
from torch import nn
from autostage.runtime import Training

class Pairs(torch.utils.data.Dataset):
    def __init__(self, bad_sample):
        self.bad_sample = bad_sample

    def __len__(self):
        return 256

    def __getitem__(self, index):
        if index == self.bad_sample:
            raise RuntimeError(f"sample {index} is corrupt")
        return torch.full((8,), index / 256), torch.ones(1)

def job(width=8, bad_sample=None):
    return Training(
        model=lambda: nn.Sequential(
            nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
        ),
        dataset=Pairs(bad_sample),
        optimizer=lambda named: torch.optim.SGD(named, lr=0.01),
        loss=lambda model, batch: nn.functional.mse_loss(model(batch[0]), batch[1]),
    )

def broken():
    raise KeyError("no such preset")
"""

JOBS: dict[str, Object] = {
    "no-module": {"entrypoint": "trian:job"},
    "raises": {"entrypoint": "train:broken"},
    "too-large": {
        "params": {"width": 12_000},
        "template": template({"resources": {"requests": {"memory": "512Mi"}}}),
    },
    "bad-sample": {
        "params": {"bad_sample": 100},
        "backoffLimit": 0,
        "template": template({}, {"name": "shipper", "image": "busybox", "command": ["sleep", "600"]}),
    },
}
SECONDS = 240


@pytest.fixture(scope="module")
def inside(cluster: Cluster) -> Iterator[Cluster]:
    shared = {
        "code": {"configMap": "code"},
        "training": {"steps": 20, "globalBatchSize": 8, "shuffle": False},
        "devices": {"type": "cpu", "min": 2},
        "parallelism": {"stages": 2},
    }
    with cluster.fresh_namespace() as found:
        found.config_map("code", {"train.py": CODE})
        found.apply(*(manifest(name, **shared | spec) for name, spec in JOBS.items()))
        yield found


@pytest.mark.parametrize(
    ("name", "words"),
    [("no-module", "trian"), ("raises", "no such preset"), ("bad-sample", "sample 100 is corrupt")],
)
@pytest.mark.quick_cases(1)
def test_the_job_fails_with_the_cause(inside: Cluster, name: str, words: str) -> None:
    job = await_phase(inside, name, "Failed", "Succeeded", timeout=SECONDS)
    assert words in condition(job, "Failed").get("message", "")
    assert job["status"]["restarts"] == 0
    inside.wait(lambda: not holding(inside, name), "the devices to be free")
    described = inside.kubectl("describe", "apj", name)
    assert words in described.partition("Events:")[2]
    assert "Traceback" not in described


def test_a_failed_trace_keeps_its_log(inside: Cluster) -> None:
    job = await_phase(inside, "raises", "Failed", timeout=SECONDS)
    assert "train.py" in inside.logs(job["status"]["lastFailure"]["pod"])


def test_a_model_that_cannot_fit_waits_and_says_why(inside: Cluster) -> None:
    job = await_phase(inside, "too-large", "Waiting", "Failed", "Succeeded", timeout=SECONDS)
    admitted = condition(job, "Admitted")
    assert admitted["reason"] == "InsufficientMemory", job["status"]["message"]
    assert "512.0 MiB" in admitted["message"]
    assert not holding(inside, "too-large")
