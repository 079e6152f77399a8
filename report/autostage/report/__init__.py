"""Shows plans and runs to people: the diagnosis, the HTML page and the trace."""
