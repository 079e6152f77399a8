"""Reconciles each job: gathers its state, asks `lifecycle` what to do, and writes the result."""
