"""The error that users see without a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, key or clip, and the mend."""
