"""The messages that producers and the consumer share."""
