"""Reads a job, its status and its logs from the cluster that kubectl would use."""
