"""A stand-in for CUDA on a CPU-only torch. `guard.load()` alone lets fake CUDA tensors take gradients."""
