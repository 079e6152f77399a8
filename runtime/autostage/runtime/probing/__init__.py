"""Times the links between ranks, for `autostage probe`."""
