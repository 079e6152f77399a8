"""A "cuda" device for a CPU-only torch: real numbers, CUDA's checks and a strict NCCL.

See docs/internals/gpu-tests.md.

- `python -m tests.stand_in run JOB.yaml` is the CLI on eight of them. STAND_IN_LOG=FILE logs their events.
- In a test marked `gpu`, `harness.job(..., device="gpu")` goes to `harness.check`, `train` and `plain`.
- `harness.train(...).events` has `.syncs()`, `.sent_bytes()` and `.where(rank=0, step=2)`; None on real GPUs.
- `@gpus.in_process` runs a test's body where torch has CUDA; see also `gpus.call` and `gpus.call_on_ranks`.
- `guard.load()` alone lets fake CUDA tensors take gradients.
"""
