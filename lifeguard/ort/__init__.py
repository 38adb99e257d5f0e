"""ONNX Runtime sessions that can be closed, cancelled and given deadlines.

_size       model_size
_dropin     InferenceSession and install(), over the stock Python package
_runtime    Runtime, over the C API
_backend    what those two share: the one path by which a model is run
_model      a model's files: their size, damage and identity, and private copies
"""

import os

# This must precede the first import of onnxruntime. Its telemetry thread looks up a remote host,
# and can hang the exit of a forked child.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from ._dropin.install import install, uninstall
from ._dropin.session import InferenceSession
from ._runtime.runtime import Runtime
from ._size.estimate import model_size

__all__ = ["InferenceSession", "Runtime", "install", "model_size", "uninstall"]
