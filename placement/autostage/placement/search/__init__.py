"""Searches parallel configs, device mappings and contiguous cuts together. Start at `joint`."""
