"""Starts the processes, and schedules their jobs."""
