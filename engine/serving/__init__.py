"""Concurrent requests, joined into batches."""
