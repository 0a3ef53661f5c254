"""Files in, payloads out: one module per format."""
