"""`autostage init`: drafts a manifest from a model and its data, or from Python source."""
