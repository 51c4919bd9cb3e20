"""Train, evaluate and run token-based driving planners and world models."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokendrive.policy import Command, Policy, Stream

__all__ = ["Command", "Policy", "Stream"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without torch.
    if name in __all__:
        from tokendrive import policy

        return getattr(policy, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
