"""What runs inside a query process. It holds no store, and may be killed at any moment."""
