"""The arithmetic and the memory of each op of a traced program."""
