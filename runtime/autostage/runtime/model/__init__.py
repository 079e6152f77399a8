"""The user's model before it is divided: building it without weights, its modes and its masked means."""
