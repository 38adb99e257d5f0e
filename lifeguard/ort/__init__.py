"""ONNX Runtime sessions that can be closed, cancelled and given deadlines."""

import os

# This must precede the first import of onnxruntime. Its telemetry thread looks up a remote host,
# and can hang the exit of a forked child.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from ._install import install, uninstall
from ._model.size import model_size
from ._runtime.runtime import Runtime
from ._session import InferenceSession

__all__ = ["InferenceSession", "Runtime", "install", "model_size", "uninstall"]
