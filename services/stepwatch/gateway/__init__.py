"""Stateless intake: network requests in, topic messages out."""
