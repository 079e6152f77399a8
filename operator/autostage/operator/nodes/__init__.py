"""What each node offers and which nodes a job may use. Pure functions."""
