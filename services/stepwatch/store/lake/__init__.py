"""Publishes the public tables to Delta Lake."""
