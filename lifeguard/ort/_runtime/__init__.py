"""ONNX Runtime over its C API.

`library`, `api`, `env`, `model`, `tensors` and `call` are the plain binding: they take raw
pointers, and trust their caller to keep those alive. `runtime`, `engine` and `session` do that.
"""
