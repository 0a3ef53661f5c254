"""Rolling windows, kept up to date from the minutes that ingest marks stale."""
