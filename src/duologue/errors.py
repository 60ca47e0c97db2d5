"""The one exception that means "your input or set-up needs changing"."""


class DuologueError(ValueError):
    """A problem that the caller can fix. The message is one line: value, rule and remedy."""
