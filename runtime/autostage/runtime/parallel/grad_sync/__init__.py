"""How replicas add up their gradients, where the plan does not leave that to DDP alone."""
