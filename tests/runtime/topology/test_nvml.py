"""The reader, through the real bindings and a stand-in for the driver's library."""

import json
import subprocess

import pytest
from typer.testing import CliRunner

from autostage.api.errors import UserError
from autostage.api.hardware.gpus import Gpu, NodeGpus
from autostage.cli.main import app
from autostage.runtime.topology.nvml import read_gpus
from autostage.runtime.topology.smi_matrix import read_matrix
from tests.runtime.topology.boards import CROSSED_PAIRS, CUBE_MESH, SWITCHED, TREE, matrix, uuid


@pytest.mark.parametrize("mood", ["normal", "old"])
@pytest.mark.parametrize("links", [CUBE_MESH, SWITCHED, TREE, CROSSED_PAIRS, [["X"]]])
def test_links_are_spelt_as_nvidia_smi_does(driver, links, mood):
    driver(links, switched=links is SWITCHED, mood=mood)
    node = read_gpus()
    assert (node.links, node.nvswitch) == (links, links is SWITCHED)
    assert node.nvlink_bytes_per_second == (25.781e9 if "NV" in str(links) else None)


def test_each_gpu_is_described(driver):
    driver(CUBE_MESH)
    node = read_gpus()
    assert node.gpus[5] == Gpu(
        product="Tesla V100-SXM2-16GB",
        uuid=uuid(5),
        memory_bytes=16 * 2**30,
        cpu_affinity="20-39,60-79",
        numa_node=1,
        compute_capability="7.0",
    )
    assert (node.driver_version, node.cuda_version) == ("550.144.03", "12.4")
    assert node.pcie_bytes_per_second == 8e9  # GPU 1 has eight lanes of the third generation.


def test_links_to_gpus_outside_the_container_are_not_taken_for_a_switch(driver):
    driver(CUBE_MESH, hidden=3)
    assert read_gpus().links == [row[:5] for row in CUBE_MESH[:5]]


def test_a_driver_that_supports_little_gives_the_worst_links(driver):
    driver(CROSSED_PAIRS, mood="sparse")
    node = read_gpus()
    assert node.gpus == [Gpu(uuid=uuid(gpu)) for gpu in range(4)]
    assert (node.links, node.pcie_bytes_per_second) == (matrix(4, lambda i, j: "SYS"), None)


def test_a_lost_gpu_is_left_out_and_mig_is_marked(driver):
    driver(CROSSED_PAIRS, lost=[1], mig=[3])
    node = read_gpus()
    assert [(gpu.uuid, gpu.mig) for gpu in node.gpus] == [(uuid(0), False), (uuid(2), False), (uuid(3), True)]
    assert (node.links[0], node.unreadable_gpus) == (["X", "NV4", "NODE"], 1)


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        (None, "Driver Not Loaded.*--from-file"),
        ({"lost": range(4)}, "none answers"),
        ({"hidden": 4}, "no GPU"),
    ],
)
def test_nothing_to_read_is_a_clear_error(driver, faults, message):
    if faults:
        driver(CROSSED_PAIRS, **faults)
    with pytest.raises(UserError, match=message):
        read_gpus()


def test_the_command_shows_the_drivers_gpus(driver):
    driver(CROSSED_PAIRS)
    output = CliRunner().invoke(app, ["topology", "-o", "json"]).stdout
    assert json.loads(output)["links"] == CROSSED_PAIRS
    assert NodeGpus.from_json(output) == read_gpus()
    table = CliRunner().invoke(app, ["topology"]).stdout
    assert " ".join(table.splitlines()[1].split()) == (
        "GPU0 X NODE NV4 NODE Tesla V100-SXM2-16GB 16.0 GiB 0 0-19,40-59"
    )


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_the_real_driver_agrees_with_nvidia_smi(tmp_path):
    def smi(*arguments):
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=True).stdout

    (tmp_path / "topo.txt").write_text(smi("topo", "-m"))
    node = read_gpus()
    assert node.links == read_matrix(tmp_path / "topo.txt").links
    listed = smi("--query-gpu=name,uuid", "--format=csv,noheader").splitlines()
    assert [f"{gpu.product}, {gpu.uuid}" for gpu in node.gpus] == listed
