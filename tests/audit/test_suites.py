"""Two public suites: every real leak in them is reported, at its line, and nothing else."""

import json
import linecache
import sys
from collections import Counter

import pytest

from tests.audit.suites import AIOFILES, LMDB

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux has every kind"),
]

LEAKS = {
    AIOFILES: {
        'assert actual == open(filename, mode="rb").read()': 6,
        'assert array == open(filename, mode="rb").read(4)': 6,
        "assert actual == open(filename).read()": 3,
        "input_file = await aiofiles.open(filename)": 1,
        'output_file = await aiofiles.open(str(tmp_filename), mode="w+")': 1,
        "": 2,  # `os.scandir` on an executor, never finished or closed
        # Detached, and so not closed.
        'async with aioopen(str(full_file), mode="rb") as file:': 1,
        'async with aioopen(str(full_file), mode="r") as file:': 1,
    },
    LMDB: {
        "return asyncio.new_event_loop().run_until_complete(coro)": 27,
        "os.symlink(path, link)": 1,  # rmtree refuses a link
    },
}


@pytest.mark.parametrize("suite", LEAKS, ids=lambda suite: suite.name)
def test_its_leaks_are_found_and_a_baseline_lets_them_pass(suite, tmp_path):
    run = suite.install(tmp_path)
    result = run("--lifeguard-watch=all", f"--lifeguard-report={tmp_path / 'leaks.json'}")
    assert "failed" not in result.stdout.splitlines()[-1], result.stdout
    leaks = json.loads((tmp_path / "leaks.json").read_text())["leaks"]
    places = [leak["where"] for leak in leaks]
    lines = (linecache.getline(each["file"], each["line"]) if each else "" for each in places)
    assert Counter(line.strip() for line in lines) == LEAKS[suite]

    known = ["--lifeguard-watch=all", "--lifeguard-baseline=known.json"]
    assert run(*known, "--lifeguard-update-baseline").returncode == 0
    result = run(*known)
    assert result.returncode == 0 and "no longer" not in result.stdout, result.stdout
