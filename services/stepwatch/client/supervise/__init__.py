"""`stepwatch run`: the parent of a command, and what it starts inside the Python processes."""
