"""ONNX Runtime's C API with nothing to protect it, for what the stock package cannot do."""

import ctypes

from lifeguard.ort._runtime import call, env, model, tensors
from lifeguard.ort._runtime.api import Api, bundled_library

from .feed import Feed

_FATAL_ONLY = model.Options(log_severity_level=4)


class BareRuntime:
    def __init__(self, threads: int) -> None:
        self.library = ctypes.CDLL(str(bundled_library()))
        self.library.OrtGetApiBase.restype = ctypes.c_void_p
        self.api = Api(self.library.OrtGetApiBase())
        self.env = env.create_env(self.api, threads)


class BareSession:
    def __init__(self, runtime: BareRuntime, path: str) -> None:
        self._api = runtime.api
        self._session = ctypes.c_void_p()
        model.create_session(self._api, runtime.env, path, _FATAL_ONLY, self._session)
        self.inputs = list(model.arguments(self._api, self._session, "Input").values())
        outputs = model.arguments(self._api, self._session, "Output")
        self._outputs = [name for name, each in outputs.items() if each.dtype is not None]

    def run(self, feed: Feed) -> None:
        packed = {name: tensors.packed(name, array) for name, array in feed.items()}
        call.run(self._api, self._session, None, self._outputs, packed)

    def release(self) -> None:
        self._api.ReleaseSession(self._session)
