"""Codecs between tokens and scenes or actions."""
