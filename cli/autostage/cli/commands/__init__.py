"""One module for each subcommand: its options, their checks, and what it prints."""
