"""`autostage run` on a folder that holds a run."""

import json

import pytest

from tests.cli.test_commands import autostage, manifest  # noqa: F401


@pytest.mark.slow
def test_edited_code_is_refused_until_the_user_chooses(manifest, tmp_path):  # noqa: F811
    job, output = manifest(parallelism={}, devices={"type": "cpu"}), tmp_path / "out"

    def run(*options):
        return autostage("run", job, "--output", output, "--no-measure", *options)

    assert run().returncode == 0
    with (tmp_path / "train.py").open("a") as code:
        code.write("\nEDITED = True\n")
    refused = run()
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "the code of train has changed" in refused.stderr and "Tracing" not in refused.stderr
    assert "The job trained no step" in run("--on-change", "Resume").stderr
    assert "is now in" in run("--on-change", "restart").stderr
    assert json.loads((output / "previous/1/run.json").read_text())["identity"]
