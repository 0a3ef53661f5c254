"""What the consumer's port serves from the store."""
