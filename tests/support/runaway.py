"""Mistakes that are easy to type, and that no machine could answer on a few hours of steps."""

RUNAWAY_QUERIES = {
    # DuckDB neither counts this one's memory nor heeds an interrupt.
    "window": "select job, step, string_agg(run, ',') over () from steps",
    "median": "select median(a.duration_ms) from steps a join steps b using (run)",
    "spill": """
        select a.*, row_number() over (order by a.duration_ms - b.duration_ms)
        from steps a join steps b using (run)""",
}
