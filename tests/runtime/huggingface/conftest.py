import pytest

from tests.runtime.huggingface import tiny


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny Llama with SmolLM2's chat template."""
    return tiny.save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache of tokens, for recipes that are called in this process."""
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
