"""Which activations a stage drops after its forward pass, and what it costs to compute them again."""
