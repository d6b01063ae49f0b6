"""ONNX files: reading, walking and writing them, with the weights left on disk."""
