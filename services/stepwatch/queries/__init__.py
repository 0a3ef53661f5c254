"""Users' SQL: its guard, its limits and its results.

A package named `query` would take the place of the function `stepwatch.query` when it is imported.
"""
