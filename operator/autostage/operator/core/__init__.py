"""What every layer shares: the view of a job, the settings, readers of raw objects and verdicts."""
