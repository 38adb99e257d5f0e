"""Public test suites that know nothing of lifeguard, from their source distributions.

Only tests that stay on loopback are chosen. Fetching them needs a package index. To run one:
`python -m tests.audit.suites NAME --lifeguard-watch=all`.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
import venv
from dataclasses import dataclass
from pathlib import Path

from tests.children import ROOT


@dataclass(frozen=True)
class Suite:
    name: str
    version: str
    args: str
    needs: str = ""

    def install(self, folder, *plugins):
        """Make a virtual environment and unpack the source. Returns a function that runs pytest."""
        venv.create(folder)
        python = [sys.executable, "-m", "pip", "--quiet", "--python", Path(folder, "bin", "python")]
        release = f"{self.name}=={self.version}"
        needs = ["pytest==9.2.0", "psutil", release, *self.needs.split(), *plugins]
        subprocess.run([*python, "install", *needs], check=True)
        if "--pyargs" in self.args:  # its tests are installed with it
            (root := Path(folder, "empty")).mkdir()
        else:
            source = ["--no-deps", "--no-binary", self.name, "--dest", folder, release]
            subprocess.run([*python, "download", *source], check=True)
            [archive] = Path(folder).glob("*.tar.gz")
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter="data")
            root = str(archive).removesuffix(".tar.gz")

        # Not the checkout itself, whose metadata would load the plugin even with no flag.
        (path := Path(folder, "path")).mkdir()
        for name in ("lifeguard", "_lifeguard_pytest.py"):
            (path / name).symlink_to(ROOT.resolve() / name)

        def run(*flags):
            plugin = ["-p", "_lifeguard_pytest"] if flags else []
            return subprocess.run(
                [Path(folder, "bin", "pytest"), "-q", *self.args.split(), *plugin, *flags],
                cwd=root,
                env={
                    **os.environ,
                    "PYTHONPATH": str(path),
                    "PYTHONDONTWRITEBYTECODE": "",
                    "PYTHONPYCACHEPREFIX": str(Path(folder, "bytecode")),
                },
                capture_output=True,
                text=True,
                timeout=900,
            )

        return run


def _files(pattern, names):
    return " ".join(pattern.format(name) for name in names.split())


AIOFILES = Suite(
    "aiofiles",
    "25.1.0",
    "tests --ignore=tests/test_simple.py --ignore=tests/threadpool/test_concurrency.py"
    " --deselect=tests/test_os.py::test_sendfile_socket"  # these three listen on every address
    " --deselect=tests/test_os.py::test_access",  # fails for root
    "pytest-asyncio==1.5.0",
)
LMDB = Suite(
    "lmdb",
    "3.0.0",
    _files("tests/{}_test.py", "env cursor txn iteration getmulti aio")
    + " --deselect=tests/env_test.py::SetMapSizeConcurrencyTest",  # fails on a busy machine
)
SUITES = [
    AIOFILES,
    LMDB,
    Suite("diskcache", "5.6.4", _files("tests/test_{}.py", "core deque index")),
    Suite("ptyprocess", "0.7.0", "tests"),
    Suite("pyproject_hooks", "1.3.3", "tests", "testpath setuptools==65.5.0"),
    Suite(
        "pyzmq",
        "27.3.0",
        _files("tests/test_{}.py", "asyncio context decorators future log message monitor")
        + " "
        + _files("tests/test_{}.py", "multipart pair poll pubsub reqrep")
        + " -m not(large)"
        # It publishes before its subscription has arrived, and may then wait for ever.
        + " --deselect=tests/test_log.py::TestPubLog::test_blank_root_topic",
        "pytest-asyncio==1.5.0 tornado",
    ),
    Suite(
        "uvicorn",
        "0.58.0",
        "-o addopts= tests/protocols/test_http.py "
        + _files("tests/test_{}.py", "default_headers lifespan server ssl")
        + " "
        + _files("tests/middleware/test_{}.py", "logging wsgi"),
        "uvicorn[standard] a2wsgi anyio httpx2 pytest-mock trustme wsproto",
    ),
]
# These are not timed. The last four did not shape the rules.
OTHERS = [
    Suite("h5py", "3.16.0", "--pyargs h5py -k not(ros3)", "pytest-mpi"),  # ros3 reads from S3
    Suite(
        "joblib",
        "1.6.0",
        "joblib/test --ignore=joblib/test/test_dask.py",
        "numpy lz4 threadpoolctl pytest-asyncio",
    ),
    Suite("aiosqlite", "0.22.1", "aiosqlite/tests/smoke.py"),
    Suite("click", "8.5.1", "tests"),
    Suite("watchdog", "7.1.1", "tests -k not(mount)", "pytest-timeout flaky PyYAML"),
    Suite("zstandard", "0.26.0", "tests --import-mode=importlib --ignore-glob=*fuzzing*", "cffi"),
]

if __name__ == "__main__":
    [suite] = [each for each in SUITES + OTHERS if each.name == sys.argv[1]]
    with tempfile.TemporaryDirectory() as folder:
        print(suite.install(folder, "pytest-cov", "pytest-xdist")(*sys.argv[2:]).stdout)
