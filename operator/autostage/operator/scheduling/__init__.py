"""Who gets how many devices: a pure function of a picture of the cluster. No I/O, no clock, no memory."""
