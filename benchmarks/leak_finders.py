"""Which of seven planted leaks each tool finds: `python -m benchmarks.leak_finders`.

It installs the others from a package index, and gives each the suite in the form that it needs.
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from tests.audit.planted import LINES, PLANTED
from tests.children import ROOT

PACKAGES = ["pytest", "psutil", "psleak==0.1.7", "pytest-memray==1.11.0", "pyleak==0.2.0"]
FOR_PSLEAK = """
import pathlib, psleak, tempfile

class TestIt(psleak.MemoryLeakTestCase):
    warmup_times, times, retries = 2, 10, 3  # the defaults would start thousands of children

for name, test in [each for each in globals().items() if each[0].startswith("test_")]:
    def method(self, test=test):
        with tempfile.TemporaryDirectory() as folder:
            self.execute(lambda: test(pathlib.Path(folder)))
    setattr(TestIt, name, method)
    del globals()[name]
"""
MARK = "\nimport pytest\npytestmark = pytest.mark."
TOOLS = {  # what to add to the suite, and the flags
    "lifeguard": ("", "-p _lifeguard_pytest --lifeguard-watch=all"),
    "psleak": (FOR_PSLEAK, ""),
    "pytest-memray": (MARK + "limit_leaks('1 MB')", "-p pytest_memray.plugin --memray"),
    "pyleak": (
        MARK + "no_leaks(threads=True, exclude_daemon_threads=False)",
        "-p pyleak.pytest_plugin",
    ),
}


def main() -> None:
    env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env["COLUMNS"] = "160"
    with tempfile.TemporaryDirectory() as folder:
        venv.create(Path(folder, "venv"))
        python = Path(folder, "venv", "bin", "python")
        pip = [sys.executable, "-m", "pip", "--quiet", "--python", python]
        subprocess.run([*pip, "install", *PACKAGES], check=True)
        for tool, (addition, flags) in TOOLS.items():
            Path(folder, "test_it.py").write_text(PLANTED + addition)
            env["PYTHONMALLOC"] = "malloc" if tool == "psleak" else ""  # or it skips every test
            print(f"{tool}:")
            for test in "test_clean", *LINES:
                command = [python, "-m", "pytest", "-rfE", "test_it.py", "-k", test, *flags.split()]
                result = subprocess.run(
                    command, cwd=folder, env=env, capture_output=True, text=True
                )
                if result.returncode not in (0, 1) or "skipped" in result.stdout:
                    raise RuntimeError(result.stdout + result.stderr)
                reason = result.stdout.splitlines()[-2].partition(" - ")[2]
                print(f"  {test}: {f'fails ({reason})' if result.returncode else 'passes'}")


if __name__ == "__main__":
    main()
