"""Writes a model's folder, from the ranks or from a checkpoint, as the model's own library would."""
