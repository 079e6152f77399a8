"""The ways in which replicas can add up their gradients: their routes, their costs, and the choice."""
