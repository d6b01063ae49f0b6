"""Between ONNX and our operators. Translation optimizes nothing."""

# Importing a family enters its operators in the tables.
from optimizer.translate import declared, elementwise, layout, linear, shapes, windows  # noqa: F401
