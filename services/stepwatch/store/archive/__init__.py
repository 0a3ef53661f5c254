"""Old rows in Parquet files, and their deletion."""
