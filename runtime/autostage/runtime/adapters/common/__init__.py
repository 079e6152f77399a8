"""What the adapters for all libraries share."""
