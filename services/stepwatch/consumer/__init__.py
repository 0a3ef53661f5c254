"""Topic messages in, committed rows out."""
