"""The DuckDB file: who holds it, its migrations, and its archive."""
