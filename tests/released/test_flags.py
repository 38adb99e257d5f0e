"""The flags that the last release's docs show, of the command and of the plugin, still work."""

import json

import pytest

from tests.released import interface
from tests.released.record import stored


def test_the_commands_flags():
    now = interface.describe_commands()
    for flag, was in stored("commands").items():
        assert set(was.pop("choices", ())) <= set(now[flag]["choices"] or ()), flag
        assert was.items() <= now[flag].items(), flag
    assert not [flag for flag in now if now[flag]["required"]]


def test_the_plugins_flags_ini_option_and_marker(pytester):
    pytester.makeini("[pytest]\nlifeguard_allow =\n    first*\n    second")
    pytester.makepyfile(
        """
        import lifeguard, pytest
        kept = []

        def leak(*names):
            kept.extend(lifeguard.Handle(1, int, name=name) for name in names)

        def test_allowed():
            leak("first of many", "second")

        @pytest.mark.lifeguard(allow=["third"])
        def test_marked():
            leak("third")

        def test_leaks():
            leak("fourth")
        """
    )
    flags = ["--lifeguard", "--lifeguard-ort", "--lifeguard-report=leaks.json"]
    assert pytester.runpytest_subprocess("--strict-markers", "--strict-config", *flags).ret == 1
    report = json.loads((pytester.path / "leaks.json").read_text())
    assert [leak["name"] for leak in report["leaks"]] == ["fourth"]


AS_FLAGS = """
    --lifeguard-watch=temp,threads --lifeguard-track=pools.Pool --lifeguard-track=pools.Client
    --lifeguard-memory-threshold=8MiB --lifeguard-baseline=known.json --lifeguard-update-baseline
"""
AS_INI = """
[pytest]
lifeguard_watch = temp,threads
lifeguard_track =
    pools.Pool
    pools.Client
lifeguard_memory_threshold = 8MiB
lifeguard_baseline = known.json
lifeguard_update_baseline = true
"""


@pytest.mark.parametrize(
    ("flags", "ini"), [(AS_FLAGS, "[pytest]"), ("", AS_INI)], ids=["flags", "ini"]
)
def test_the_plugins_options_to_watch_track_and_keep_a_baseline(pytester, flags, ini):
    pytester.makeini(ini)
    pytester.makepyfile(
        pools="""
        class Pool:
            def close(self): pass

        class Client:
            def close(self): pass
        """
    )
    pytester.makepyfile(
        """
        import pools, threading
        kept = []

        def test_pool():
            kept.append(pools.Pool())

        def test_client():
            kept.append(pools.Client())

        def test_thread():
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        """
    )
    assert pytester.runpytest_subprocess("--strict-config", *flags.split()).ret == 0
    known = json.loads((pytester.path / "known.json").read_text())["known"]
    assert sorted(leak["kind"] for leak in known) == ["instance", "instance", "thread"]
