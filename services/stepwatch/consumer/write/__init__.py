"""Flattened rows into the store, inside the caller's transaction."""
