"""ONNX Runtime over its C API.

`api`, `env`, `model`, `tensors` and `call` are the plain binding: they take raw pointers, and trust
their caller to keep those alive. `runtime` and `session` are the callers that do.
"""
