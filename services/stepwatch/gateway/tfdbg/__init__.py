"""The `tensorflow.EventListener` service. Its time is added to the debugged job's steps."""
