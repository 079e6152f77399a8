"""How a job is parallelised, apart from which devices it gets and where its model is cut."""
