"""ONNX Runtime sessions that can be closed, cancelled and given deadlines."""

import os

# This must precede the first import of onnxruntime. Its telemetry thread looks up a remote host,
# and can hang the exit of a forked child.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__: list[str] = []
