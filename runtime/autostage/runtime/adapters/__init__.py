"""Makes a `Training` from a script that was written for transformers, TRL or Lightning."""
