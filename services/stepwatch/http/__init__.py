"""What every HTTP service shares: the app, its middleware, tokens and limits."""
