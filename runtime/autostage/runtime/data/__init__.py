"""The user's data as one seeded stream of samples, and the layout of its batches."""
