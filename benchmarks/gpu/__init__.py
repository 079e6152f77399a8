"""`make test-gpu`: the GPU tests, then Autostage against its own plan and against a hand-written loop."""
