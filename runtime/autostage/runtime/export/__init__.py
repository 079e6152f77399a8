"""`autostage export`: writes a checkpoint as a model's folder, in one process and outside the run."""
