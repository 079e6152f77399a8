"""What the launcher's children run, and how they find and watch each other."""
