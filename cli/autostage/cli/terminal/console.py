"""The console for progress. It writes to stderr, so that stdout holds only a command's result."""

from rich.console import Console

progress_console = Console(stderr=True)
