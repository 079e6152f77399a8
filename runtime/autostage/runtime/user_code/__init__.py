"""Works with the user's own code: its stack frames and errors, the objects that it holds, and its seeds."""
