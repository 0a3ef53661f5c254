"""The DuckDB file: who holds it, its migrations, and users' SQL."""
