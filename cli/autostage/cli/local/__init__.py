"""Traces and plans a manifest on this machine, without Kubernetes."""
