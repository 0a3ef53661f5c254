"""What a worker can learn of its launch: the scheduler, the command and the commit."""
