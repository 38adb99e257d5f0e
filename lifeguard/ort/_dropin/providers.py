"""The `providers` and `provider_options` arguments."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_ON_THE_CPU = {"CPUExecutionProvider", "AzureExecutionProvider"}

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


def names(providers: Any) -> list[Any]:
    return [each[0] if isinstance(each, tuple) else each for each in providers or ()]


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
