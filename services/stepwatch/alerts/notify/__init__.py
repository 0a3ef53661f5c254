"""Tells receivers about firing alerts, through an outbox that survives restarts."""
