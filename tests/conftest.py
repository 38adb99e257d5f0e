import os

# Without this, importing onnxruntime starts a thread that contacts an outside host.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

pytest_plugins = ["pytester"]
