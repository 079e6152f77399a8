"""`autostage fetch`: copies a job's output from its claim, through a pod that reads it."""
