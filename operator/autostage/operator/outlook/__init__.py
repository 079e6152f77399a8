"""Where a job could run and how fast, whatever other jobs hold."""
