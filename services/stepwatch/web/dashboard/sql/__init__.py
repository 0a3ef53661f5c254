"""The SQL page and its download."""
