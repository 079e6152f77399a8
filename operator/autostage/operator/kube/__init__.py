"""Talks to the API server: the client, the cache and the watches that feed it."""
