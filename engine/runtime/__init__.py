"""The scheduler: it runs submitted functions and plans on the workers."""
