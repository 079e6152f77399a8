"""`autostage scale`: sweeps a job over models, data, batches and device counts."""
