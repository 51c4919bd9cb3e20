"""A policy and data become one row per window."""
