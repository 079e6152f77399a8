"""Starts a pod's child processes and turns their ends into one result. The parent never imports torch."""
