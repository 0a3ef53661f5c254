"""Tables of steps, in CSV or JSON."""
