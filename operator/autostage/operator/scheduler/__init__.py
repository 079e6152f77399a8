"""Who gets how many devices: a pure function of a snapshot of the cluster. No I/O, no clock."""
