"""A trained model with its tokenizers, which needs neither Lightning nor the training data."""

from tokendrive.policy.policy import Policy

__all__ = ["Policy"]
