"""The exceptions that the optimizer raises."""

from rulegen.errors import RulegenError


class ModelError(RulegenError):
    """The model cannot be read, or is not valid ONNX."""


class OptionError(RulegenError):
    """An option, input or shape does not fit the model."""


class PlanError(RulegenError):
    """The plan cannot be read, or was made for a model of another structure."""


class TargetError(RulegenError):
    """The target is missing, or cannot run the model."""


class LoweringError(TargetError):
    """The model has an operator that cannot be expressed in JAX."""
