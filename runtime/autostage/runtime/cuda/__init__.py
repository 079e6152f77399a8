"""What a job for GPUs needs so that its code means the same in a tracer without one, and on a rank."""
