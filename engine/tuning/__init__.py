"""Rewrites for speed, made once the devices are known."""
