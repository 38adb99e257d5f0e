"""What pytest loads of lifeguard's plugin: its options.

This is outside the package, so that a run with none of them does not import lifeguard at all.

PYTEST_DONT_REWRITE: it has no assertions, and pytest warns if it was imported too early to rewrite.
"""

from __future__ import annotations

from typing import Any

import pytest

_FLAGS = ["lifeguard", "lifeguard_ort", "lifeguard_report"]
_WITH_INI = ["watch", "track", "baseline", "update_baseline"]
_HAS_ORT = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("lifeguard", "leak audits")
    group.addoption(
        "--lifeguard",
        action="store_true",
        help="Fail each test or fixture that leaks a lifeguard handle or lease.",
    )
    group.addoption(
        "--lifeguard-ort",
        action="store_true",
        help="Also guard and audit every onnxruntime.InferenceSession. Implies --lifeguard.",
    )
    group.addoption(
        "--lifeguard-report",
        metavar="FILE.json",
        help="Write the leaks to a JSON file. Implies --lifeguard.",
    )

    def add(name: str, ini: Any, text: str, **options: Any) -> None:
        implied = " Implies --lifeguard." if name in _WITH_INI else ""
        group.addoption(f"--lifeguard-{name.replace('_', '-')}", help=text + implied, **options)
        parser.addini(f"lifeguard_{name}", text + implied, type=ini)

    add(
        "watch",
        "linelist",
        "Also watch any of fds, threads, children, tasks, temp, ipc, maps and memory, or all.",
        action="append",
        metavar="KINDS",
    )
    add(
        "track",
        "linelist",
        "Also fail for an instance of this class that is left alive and was never closed.",
        action="append",
        metavar="pkg.Class",
    )
    add("baseline", "string", "A file of known leaks, which fail nothing.", metavar="FILE")
    add(
        "update_baseline",
        "bool",
        "Write the leaks of the tests that run to the baseline, and fail for none.",
        action="store_true",
    )
    add(
        "memory_threshold",
        "string",
        "The least native heap that is a leak, if it is left allocated (default: 4MB).",
        metavar="SIZE",
    )
    parser.addini(
        "lifeguard_allow",
        "Patterns for the names of things that may leak, or for the modules that make them.",
        type="linelist",
    )


def setting(config: pytest.Config, name: str) -> Any:
    """The flag's value if it was given, or else the ini option's."""
    value = config.getoption(f"lifeguard_{name}")
    if value is not None and value is not False:
        return value
    try:
        return config.getini(f"lifeguard_{name}")
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"lifeguard_{name}: {error}") from None


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.lifeguard_ort:
        _install_ort(early_config)


def _install_ort(config: pytest.Config) -> None:
    try:
        from lifeguard import ort
    except ImportError as error:
        raise pytest.UsageError(f"--lifeguard-ort needs onnxruntime: {error}") from None
    if _HAS_ORT not in config.stash:
        config.stash[_HAS_ORT] = True
        ort.install()
        config.add_cleanup(ort.uninstall)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "lifeguard(allow=[...]): patterns for the things that may leak here."
    )
    # If a conftest loaded this plugin, the hook above never ran.
    if config.getoption("lifeguard_ort"):
        _install_ort(config)
    flags = [*_FLAGS, *(f"lifeguard_{name}" for name in _WITH_INI)]
    if any(config.getoption(flag) not in (False, None) for flag in flags) or any(
        setting(config, name) for name in _WITH_INI
    ):
        from lifeguard.audit._plugin import start

        start(config)
