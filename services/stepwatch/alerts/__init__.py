"""Rules that watch the stored steps, and the episodes that they record."""
