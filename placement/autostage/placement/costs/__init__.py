"""The cost model: the time and memory of any part of a graph. Start at `chain`, `timing` and `memory`."""
