"""OrtEnv: the library's one environment, and the thread pool that lives in it."""

from .api import Api, held, result_of

_LOG_WARNINGS = 2


def create_env(api: Api, threads: int) -> int:
    """Return a counted reference to the Env. With `threads` 0, ONNX Runtime sizes the pool."""
    created = result_of(api.CreateThreadingOptions)
    with held(created, api.ReleaseThreadingOptions, "OrtThreadingOptions") as options:
        api.SetGlobalIntraOpNumThreads(options, threads)
        # Sessions run their nodes in sequence, so the second pool would only ever be idle.
        api.SetGlobalInterOpNumThreads(options, 1)
        env: int = result_of(
            api.CreateEnvWithGlobalThreadPools, _LOG_WARNINGS, b"lifeguard", options
        )
    return env
