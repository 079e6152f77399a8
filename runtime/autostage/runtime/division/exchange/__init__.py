"""What replicas exchange during a pass to stay exact where samples are coupled."""
