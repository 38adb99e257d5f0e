"""The programs that wrote the stored reports, snapshots and baselines."""

import json
import os
import subprocess
import sys
from pathlib import Path

import lifeguard

LEAKS = """\
import lifeguard


def leak():
    library = lifeguard.Handle(1, int, name="library")
    db = lifeguard.Handle(2, int, name="db", needs=[library])
    query = lifeguard.Handle(3, int, name="query", owner=db)
    lifeguard.Handle(4, int, name="lost", warn=False)
    library.close()
    return library, db, query, query.lease()
"""
FILES = {
    "leaks.py": LEAKS,
    "program.py": "import leaks\n\nkept = leaks.leak()\n",
    "test_leaks.py": "import leaks\n\nkept = []\n\n\ndef test():\n    kept.append(leaks.leak())\n",
    "pytest.ini": "[pytest]\n",
    "snapshot.py": """\
import leaks
import lifeguard.audit

kept = leaks.leak()
with open("out.json", "w") as out:
    out.write(lifeguard.audit.snapshot().to_json())
""",
}
SUITE = {
    "leaks.py": LEAKS,
    "pytest.ini": "[pytest]\n",
    "test_known.py": """\
import threading

import leaks
import pytest

kept = []


@pytest.fixture(scope="session")
def server():
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def test_handles(server):
    kept.append(leaks.leak())
""",
}
PYTEST = ["-m", "pytest", "-p", "_lifeguard_pytest"]
COMMANDS = {
    "run_report": ["-m", "lifeguard", "run", "--report", "out.json", "program.py"],
    "pytest_report": [*PYTEST, "--lifeguard-report=out.json"],
    "snapshot": ["snapshot.py"],
}


def _run(arguments, files, folder):
    for file, text in files.items():
        Path(folder, file).write_text(text)
    settings = {
        "PYTHONPATH": str(Path(lifeguard.__file__).parent.parent),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=120,
    )


def run_leaky_suite(folder, *flags):
    """Run a suite in which a test leaks handles, and a wider fixture leaks a thread."""
    return _run([*PYTEST, "--lifeguard-watch=threads", *flags], SUITE, folder)


def output(name, folder):
    """What a program writes, with this folder's frames alone, and ids that count from zero."""
    folder = Path(folder).resolve()
    result = _run(COMMANDS[name], FILES, folder)
    assert (folder / "out.json").exists(), result.stdout + result.stderr
    document = json.loads((folder / "out.json").read_text())
    entries = document["handles" if name == "snapshot" else "leaks"]
    ids = sorted({entry["id"] for entry in entries})
    for entry in entries:
        entry["id"] = ids.index(entry["id"])
        entry["owner_id"] = None if entry["owner_id"] is None else ids.index(entry["owner_id"])
        entry["needs"] = [ids.index(need) for need in entry["needs"]]
        entry["stack"] = [line for line in entry["stack"] if Path(line["file"]).name in FILES]
        for line in filter(None, [entry["where"], *entry["stack"]]):
            line["file"] = Path(line["file"]).name
    return document
