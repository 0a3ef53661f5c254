"""A small real fleet, one of whose workers leaks."""
