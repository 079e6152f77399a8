"""One rank's optimizer and scheduler."""

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from autostage.api.job import TrainingSettings
from autostage.runtime.model.optimizer import build_optimizer, build_scheduler, prefer_fused
from autostage.runtime.parallel.share import Share
from autostage.runtime.training import Training
from autostage.runtime.user_code import blame_user


class Update:
    def __init__(
        self, training: Training, settings: TrainingSettings, model: nn.Module, share: Share
    ) -> None:
        self._training, self._settings, self._share = training, settings, share
        own = share.parameters
        self.optimizer = build_optimizer(training, {**dict(model.named_parameters()), **own}, own)
        prefer_fused(self.optimizer)
        self.scheduler = build_scheduler(training, self.optimizer)

    def apply(self, step: int, loss: float, norm: float) -> None:
        """Takes step number `step`, counted from 1, with the gradients that the weights hold."""
        limit = self._settings.max_grad_norm
        if limit and (factor := limit / (norm + 1e-6)) < 1:
            self._share.scale_gradients(factor)
        with blame_user("the optimizer step"):
            self.optimizer.step()
        for parameter in self._share.parameters.values():
            parameter.grad = None
        with blame_user("the scheduler step"):
            if isinstance(self.scheduler, ReduceLROnPlateau):
                if self._training.eval_dataset is None:
                    self.scheduler.step(loss)
            elif self.scheduler is not None:
                self.scheduler.step()

    def after_evaluation(self, step: int, loss: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(loss)
