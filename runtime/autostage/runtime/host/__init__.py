"""A process's surroundings: its cores, memory allocator, network interface and API server."""
