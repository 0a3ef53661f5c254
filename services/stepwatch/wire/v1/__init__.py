"""Generated from schemas/ by `make generate`."""
