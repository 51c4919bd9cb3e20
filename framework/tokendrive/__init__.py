"""Train, evaluate and run token-based driving planners and world models."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokendrive.policy import Policy

__all__ = ["Policy"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without torch.
    if name == "Policy":
        from tokendrive.policy import Policy

        return Policy
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
