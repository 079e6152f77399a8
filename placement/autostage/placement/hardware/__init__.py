"""How fast devices and links are. To add a GPU, add a line to `gpu_catalogue`."""
