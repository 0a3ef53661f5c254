"""Durable, ordered queues of envelopes: Kafka, or a SQLite file."""
