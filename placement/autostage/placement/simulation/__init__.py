"""The discrete-event simulator that gives the time of one training step."""
