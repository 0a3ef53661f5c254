"""The process in which a server runs the built-in rules. `handle` is the consumer's side."""
