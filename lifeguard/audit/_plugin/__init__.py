"""The pytest plugin, which `_lifeguard_pytest` starts when one of its options is given.

Nothing else in `audit` imports this folder, so the audit works without pytest.
"""

import pytest

from .auditor import Auditor
from .known import Known
from .summary import Summary
from .watcher import Watcher


def start(config: pytest.Config) -> None:
    known, watcher = Known(config), Watcher(config)
    register = config.pluginmanager.register
    if known.path is not None:
        register(known, "lifeguard-baseline")
    if watcher.options:
        register(watcher, "lifeguard-watcher")
    if not hasattr(config, "workerinput"):  # pytest-xdist's workers leave it to the controller
        register(Summary(config), "lifeguard-summary")
    register(Auditor(config, watcher, known), "lifeguard-auditor")
