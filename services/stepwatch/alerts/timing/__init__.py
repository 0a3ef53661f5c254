"""What the rules about step times share, and how a straggler is told from those who wait for it."""
