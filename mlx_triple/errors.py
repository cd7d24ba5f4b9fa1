"""The one exception that stands for a user's mistake."""


class UserError(ValueError):
    """A mistake that the caller can fix. Commands print its message without a traceback."""
