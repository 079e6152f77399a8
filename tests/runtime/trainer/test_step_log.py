import math

import torch

from autostage.runtime.data.batch import Batch
from autostage.runtime.trainer.step_log import StepLog, count_tokens
from tests.runtime.jobs import overfitting


def test_padding_is_not_counted_as_tokens():
    ids = torch.ones(2, 3, dtype=torch.long)
    padded = {"input_ids": ids, "attention_mask": torch.tensor([[1, 1, 0], [1, 0, 0]])}
    assert count_tokens(map(Batch.of, [padded, {"input_ids": ids}, (ids, ids)])) == 3 + 6


def test_the_users_values_never_replace_ours():
    log = StepLog(overfitting.job(), None)
    log.trained(4, {"loss": 1.0, "epoch": None}, {"step": 9.0, "epoch": 2.0, "ratio": math.nan, "top1": 0.5})
    assert log.values == {"loss": 1.0, "train_step": 9.0, "train_epoch": 2.0, "top1": 0.5}
