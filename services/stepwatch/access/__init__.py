"""How a command reaches a store: in a local folder, or through a server."""
