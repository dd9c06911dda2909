"""Stages that overlap, and the flow of items between them."""
