"""A trained model with its tokenizers, which needs neither Lightning nor the training data."""

from tokendrive.policy.policy import Policy
from tokendrive.policy.stream import Stream
from tokendrive_data.clip import Command

__all__ = ["Command", "Policy", "Stream"]
