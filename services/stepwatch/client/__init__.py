"""What a training or serving job imports. It never blocks, raises or grows without bound."""
