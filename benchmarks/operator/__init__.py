"""The operator with many jobs on a real API server, against a bare kopf handler."""
