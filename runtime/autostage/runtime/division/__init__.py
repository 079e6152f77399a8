"""Shows that a batch may be divided, and makes up for it where its samples are coupled."""
