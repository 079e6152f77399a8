"""Creates a job's pods, for real or as a dry run, and interprets the API server's refusals."""
