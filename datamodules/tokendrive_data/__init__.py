"""Driving clips, their shards, and the windows that models read."""
