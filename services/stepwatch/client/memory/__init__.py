"""What a step holds, on the host and on each accelerator."""
