"""All that is specific to CUDA and NCCL. The rest of the runtime uses `torch.accelerator`.

It also makes a GPU job's code behave alike in the tracer, which has no GPU, and on a rank.
"""
