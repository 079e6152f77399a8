"""What a node's labels and its topology record say about its GPUs and its network."""
