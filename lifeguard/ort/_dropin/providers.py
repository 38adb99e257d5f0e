"""The `providers` and `provider_options` arguments."""

import importlib.metadata
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnxruntime

_ON_THE_CPU = {"CPUExecutionProvider", "AzureExecutionProvider"}

# These are done with a model's path once it has loaded. Others compile it, perhaps at its first
# run, and name their caches after it.
_DONE_WITH_THE_PATH = {*_ON_THE_CPU, "CUDAExecutionProvider"}

# The build of ONNX Runtime that brings each provider.
_BUILDS = {
    "CANNExecutionProvider": "onnxruntime-cann",
    "CUDAExecutionProvider": "onnxruntime-gpu",
    "DmlExecutionProvider": "onnxruntime-directml",
    "MIGraphXExecutionProvider": "onnxruntime-migraphx",
    "OpenVINOExecutionProvider": "onnxruntime-openvino",
    "QNNExecutionProvider": "onnxruntime-qnn",
    "ROCMExecutionProvider": "onnxruntime-rocm",
    "TensorrtExecutionProvider": "onnxruntime-gpu",
    "VitisAIExecutionProvider": "onnxruntime-vitisai",
    "WebGpuExecutionProvider": "onnxruntime-webgpu",
}

# The options whose value is an address, written as a number. A config entry has a dotted prefix.
_ADDRESS = re.compile(
    r"""(.*\.)?(
        user_compute_stream | user_aux_stream_array | default_memory_arena_cfg
        | \w*external_(alloc|free|empty_cache) | \w*bytestream
        | context | webgpuInstance | webgpuDevice | dawnProcTable | \w+_(ptr|pointer|handle)
    )""",
    re.VERBOSE | re.IGNORECASE,
)


def accelerators(providers: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in providers if name not in _ON_THE_CPU)


def names(providers: Any) -> list[str]:
    """The names in the argument. What is wrong with it is left for the stock session to say."""
    listed = providers if isinstance(providers, list | tuple) else ()
    found = [each[0] if isinstance(each, tuple) and each else each for each in listed]
    return [name for name in found if isinstance(name, str)]


def need_the_path(providers: Any) -> bool:
    return not _DONE_WITH_THE_PATH.issuperset(names(providers))


def check_not_overwritten(providers: Any) -> None:
    """Every build installs into one folder, and pip lets the CPU's replace an accelerated one."""
    for name in names(providers):
        build = _BUILDS.get(name)
        if build is None or name in onnxruntime.get_available_providers():
            continue
        if _is_installed(build) and _is_installed("onnxruntime"):
            raise RuntimeError(
                f"{name} is gone, because onnxruntime has been installed over {build}. Run: pip "
                f"uninstall -y onnxruntime {build} && pip install {build}, and from then on "
                "install lifeguard without its ort extra"
            )


def _is_installed(build: str) -> bool:
    try:
        files = importlib.metadata.files(build) or []
    except importlib.metadata.PackageNotFoundError:
        return False
    # A plug-in can have a build's name, but has a folder of its own. Not every installer lists
    # files.
    packages = {path.parts[0] for path in files if path.name == "__init__.py"}
    return not packages or "onnxruntime" in packages


def snapshot(value: Any) -> Any:
    """Copy an argument, with its options as the strings that the stock session makes of them."""
    if isinstance(value, tuple):
        return tuple(map(snapshot, value))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(snapshot, value))
    if isinstance(value, dict):
        return {str(key): str(option) for key, option in value.items()}
    return value


def addresses(value: Any) -> list[str]:
    """Describe each option in an argument that is a pointer, and not a null one."""
    if isinstance(value, Mapping):
        return [
            f"the address in {key!r}"
            for key, option in value.items()
            if _ADDRESS.fullmatch(str(key)) and str(option).strip("0x")
        ]
    if isinstance(value, list | tuple):
        return [found for each in value for found in addresses(each)]
    return []
