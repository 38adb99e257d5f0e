"""The pytest plugin. Until one of its flags is given, it only declares them.

PYTEST_DONT_REWRITE: it has no assertions, and pytest warns if it was imported too early to rewrite.
"""

from __future__ import annotations

import pytest

_FLAGS = ["lifeguard", "lifeguard_ort", "lifeguard_report"]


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
    parser.addini(
        "lifeguard_allow",
        "Patterns for the names of handles that may leak, or for the modules that make them.",
        type="linelist",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.lifeguard_ort:
        try:
            from .. import ort
        except ImportError as error:
            raise pytest.UsageError(f"--lifeguard-ort needs onnxruntime: {error}") from None
        ort.install()
        early_config.add_cleanup(ort.uninstall)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "lifeguard(allow=[...]): patterns for the handles that may leak here."
    )
    if any(config.getoption(flag) not in (False, None) for flag in _FLAGS):
        from .auditor import Auditor
        from .summary import Summary

        if not hasattr(config, "workerinput"):  # pytest-xdist's workers leave it to the controller
            config.pluginmanager.register(Summary(config), "lifeguard-summary")
        config.pluginmanager.register(Auditor(config), "lifeguard-auditor")
