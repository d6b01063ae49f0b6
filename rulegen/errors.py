"""The exceptions that report bad input."""


class RulegenError(Exception):
    """Base of every error that rulegen raises on purpose. The message names the cause."""


class RuleError(RulegenError):
    """Rule text that cannot be read, or a rule that is needed and not proved."""
