"""Pure, columnar functions from payload bytes to Arrow tables."""
