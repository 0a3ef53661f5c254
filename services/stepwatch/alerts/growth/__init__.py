"""Tells memory that keeps growing from memory that rises and settles. No clock, and no I/O."""
