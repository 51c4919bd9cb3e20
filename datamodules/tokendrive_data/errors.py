"""The error that users see without a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, key or clip, and the mend."""


def require_format(path: object, kind: str, found: object, ours: int) -> None:
    if found != ours:
        raise UserError(f"{path} has {kind} format {found}, and this release reads {ours}. Upgrade tokendrive.")
