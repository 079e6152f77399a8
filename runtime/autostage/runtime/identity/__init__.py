"""What makes two jobs the same run."""
