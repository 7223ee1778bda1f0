"""The `onnx` engine, and the builder of the graphs that it runs."""
