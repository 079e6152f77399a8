"""The learned placer against its rivals, on layer profiles that it was not trained on."""
