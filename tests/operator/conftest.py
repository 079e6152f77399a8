import pytest

from tests.operator.miniature import Miniature


@pytest.fixture
def miniature():
    made = []

    def make(*nodes, **settings):
        made.append(Miniature(*nodes, **settings))
        return made[-1]

    yield make
    for one in made:
        one.close()
