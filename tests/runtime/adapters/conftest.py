import pytest


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    from tests.runtime.jobs import trainer_scripts

    trainer_scripts.save_model(path := tmp_path_factory.mktemp("pretrained"))
    return str(path)
