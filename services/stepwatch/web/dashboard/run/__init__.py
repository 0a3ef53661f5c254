"""One run: its page, its charts and its traces."""
