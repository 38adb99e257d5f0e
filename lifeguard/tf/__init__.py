"""TensorFlow sessions that are safe to close, over the C API and without importing tensorflow."""

from ._api import TensorFlowError
from ._session import Session

__all__ = ["Session", "TensorFlowError"]
