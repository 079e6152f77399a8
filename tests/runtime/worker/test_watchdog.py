"""The watchdog says what a stuck rank was doing."""

from traceback import FrameSummary

import pytest

from autostage.runtime.data import samples
from autostage.runtime.loader import workers
from autostage.runtime.worker.watchdog import _suspicion


@pytest.mark.parametrize("module", [samples, workers])
def test_a_rank_that_waits_for_data_is_the_first_suspect(module):
    assert _suspicion([FrameSummary(module.__file__, 1, "read")]) == (3, " reading data")
