"""Programs whose JSON output is stored, to be compared with what they write today."""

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
COMMANDS = {
    "run_report": ["-m", "lifeguard", "run", "--report", "out.json", "program.py"],
    "pytest_report": ["-m", "pytest", "-p", "_lifeguard_pytest", "--lifeguard-report=out.json"],
    "snapshot": ["snapshot.py"],
}


def output(name, folder):
    """What a program writes, with this folder's frames alone, and ids that count from zero."""
    folder = Path(folder).resolve()
    for file, text in FILES.items():
        (folder / file).write_text(text)
    settings = {
        "PYTHONPATH": str(Path(lifeguard.__file__).parent.parent),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    result = subprocess.run(
        [sys.executable, *COMMANDS[name]],
        cwd=folder,
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=120,
    )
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
