"""Expert parallelism: each rank of a group holds some of a mixture's experts."""
