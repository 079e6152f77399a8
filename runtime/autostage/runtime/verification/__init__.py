"""`autostage verify`: a few steps of a job under its plan, against a plain PyTorch loop."""
