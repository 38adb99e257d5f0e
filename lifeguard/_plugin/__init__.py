"""The pytest plugin, which `_lifeguard_pytest` starts when one of its options is given.

PYTEST_DONT_REWRITE: it has no assertions, and pytest warns if it was imported too early to rewrite.
"""

import pytest

import _lifeguard_pytest


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    """For `-p lifeguard._plugin` and `pytest_plugins`, whether or not entry points are loaded."""
    if not pluginmanager.is_registered(_lifeguard_pytest):
        # Under the entry point's name, so that pytest does not load it a second time.
        is_taken = pluginmanager.has_plugin("lifeguard") or pluginmanager.is_blocked("lifeguard")
        pluginmanager.register(_lifeguard_pytest, None if is_taken else "lifeguard")


def start(config: pytest.Config) -> None:
    from .auditor import Auditor
    from .known import Known
    from .summary import Summary
    from .watcher import Watcher

    known, watcher = Known(config), Watcher(config)
    register = config.pluginmanager.register
    if known.path is not None:
        register(known, "lifeguard-baseline")
    if watcher.options:
        register(watcher, "lifeguard-watcher")
    if not hasattr(config, "workerinput"):  # pytest-xdist's workers leave it to the controller
        register(Summary(config), "lifeguard-summary")
    register(Auditor(config, watcher, known), "lifeguard-auditor")
