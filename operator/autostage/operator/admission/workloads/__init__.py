"""What admission remembers of each job. All of it can be worked out again after a restart."""
