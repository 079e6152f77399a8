"""The sandbox's container runtime: a process under bubblewrap, in this Python environment."""
