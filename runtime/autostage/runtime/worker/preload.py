"""Imported once by the fork server, so that no child pays for these imports again."""

import gc
import signal

# A signal to the whole process group must leave the server alive to report its children's ends.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
gc.disable()

import torch._dynamo  # noqa: E402
import torch.export._trace  # noqa: E402, F401

import autostage.runtime.launcher.child  # noqa: E402
import autostage.runtime.worker.tasks  # noqa: E402, F401

# What was imported lives for good; leaving it out of collections keeps them short and its pages shared.
gc.freeze()
gc.enable()
