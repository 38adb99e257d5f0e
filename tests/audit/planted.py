"""An ordinary suite with seven leaks planted in it."""

LINES = {
    "test_descriptor": "os.open(os.devnull, os.O_RDONLY)",
    "test_dropped_file": "assert open(__file__).read()",
    "test_mapping": "kept.append(mmap.mmap(-1, 1 << 20))",
    "test_malloc": "assert libc.malloc(8_000_000)",
    "test_thread": "threading.Thread(target=threading.Event().wait, daemon=True).start()",
    "test_child": 'kept.append(subprocess.Popen("cat", stdin=idle, stdout=subprocess.DEVNULL))',
    "test_sqlite": 'kept.append(sqlite3.connect(tmp_path / "app.db"))',
}
PLANTED = """
import ctypes, mmap, os, sqlite3, subprocess, threading

kept, libc = [], ctypes.CDLL(None)
idle, _ = os.pipe()  # so that the child ends when the suite does


def test_clean(tmp_path):
    (tmp_path / "notes").write_text("text")
""" + "".join(
    f"\n\ndef {name}(tmp_path):\n    assert tmp_path.exists()\n    {line}\n    assert kept != 0\n"
    for name, line in LINES.items()
)
