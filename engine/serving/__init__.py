"""Many runs at once: pipelines of stages, and batches of requests."""
