"""Speed and size, as ratios measured side by side. Run `python -m benchmarks [AREA ...]`."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
