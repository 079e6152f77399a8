"""Jobs whose optimizer changes, as they train, something that a traced graph holds fixed."""

import torch
import torch.nn.functional as F
from torch import nn

from autostage.runtime import Training
from tests.runtime.jobs.regressions import layer, pairs


def changing(what, named=False):
    settings = {"loss": "mse_loss", "target": torch.ones(()), "after": None, "activation": torch.tanh}
    later = {"loss": "l1_loss", "target": torch.zeros(()), "after": torch.sin, "activation": torch.relu}

    def loss(model, batch):
        result = settings["activation"](model(batch[0]))
        result = settings["after"](result) if settings["after"] else result
        own = getattr(F, settings["loss"])(result, batch[1] * settings["target"])
        return {"loss": own, "mean": result.mean()} if named else own

    def optimizer(parameters):
        weights = [weight for _, weight in parameters]
        built = torch.optim.SGD(weights, lr=0.1, momentum=0.9)
        if what == "frozen":
            for weight in weights[:3]:
                weight.requires_grad_(False)
        elif what == "thawed":
            built.register_step_post_hook(lambda *_: weights[2].requires_grad_())
        else:
            built.register_step_post_hook(lambda *_: settings.update({what: later[what]}))
        return built

    def model():
        return nn.Sequential(layer(), layer().requires_grad_(what != "thawed"))

    return Training(model, pairs(), optimizer, loss=loss)
