"""What can be learnt from a model's files without loading it. Nothing here calls ONNX Runtime."""
