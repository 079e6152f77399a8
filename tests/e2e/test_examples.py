"""The API server accepts every example manifest as it is."""

import yaml

from tests.runtime.harness import ROOT


def test_every_example_is_accepted(namespace):
    files = sorted((ROOT / "manifests" / "examples").glob("*.yaml"))
    documents = [document for file in files for document in yaml.safe_load_all(file.read_text())]
    accepted = namespace.kubectl(
        "create", "--dry-run=server", "--validate=strict", "-o", "name", *(f"--filename={f}" for f in files)
    )
    assert len(accepted.split()) == len(documents) > 0
