"""The released flags of the command and of the pytest plugin still work."""

import json

from tests.released import interface
from tests.released.record import stored


def test_the_commands_arguments():
    now = interface.describe_commands()
    released = stored("commands")
    for flag, was in released.items():
        assert set(was.pop("choices") or ()) <= set(now[flag].pop("choices") or ()), flag
        assert now[flag] == was, flag
    assert not [flag for flag in now.keys() - released if now[flag]["required"] and " -" in flag]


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
