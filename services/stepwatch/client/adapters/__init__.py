"""The frameworks. Each module is imported only by a job that already has its framework."""
