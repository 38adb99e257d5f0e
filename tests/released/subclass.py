"""A user's subclass of the stock session. Stored pickles name it, so it cannot move."""

import lifeguard.ort  # noqa: F401  (before onnxruntime, to turn its telemetry off)

# isort: split
import onnxruntime


class Model(onnxruntime.InferenceSession):
    pass
