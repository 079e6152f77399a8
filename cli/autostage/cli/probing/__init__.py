"""`autostage probe`, and the figures that it leaves for other commands."""
