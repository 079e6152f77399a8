"""Runs one pod as a kubelet would: its volumes, variables, containers, probes and status."""
