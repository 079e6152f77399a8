"""Plans that run chunks of the traced graph, in the order of passes that the plan fixes."""
