"""The parts, wired together into processes."""
