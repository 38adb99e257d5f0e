"""Each program runs on `libarchive`, and on `libarchive_plain` as its control."""

from tests.binding.conftest import needs_library
from tests.children import run, run_clean

pytestmark = needs_library("archive")

PRELUDE = """
    import gc, importlib, io, sys, tarfile, threading, warnings, weakref
    from tests.binding.bindings.libarchive import ArchiveError, Writer
    Reader = importlib.import_module("tests.binding.bindings." + sys.argv[1]).Reader

    FILES = [(f"file {n}", bytes([n]) * 7000 * n) for n in range(20)]
    with Writer(out := io.BytesIO()) as writer:
        for name, data in FILES:
            writer.add(name, data)
    TAR = out.getvalue()

    class Slow(io.BytesIO):
        "Runs `action` on another thread during its third read, and gives that a moment."
        reads = 0
        def readinto(self, buffer):
            self.reads += 1
            if self.reads == 3:
                self.thread = threading.Thread(target=action)
                self.thread.start()
                self.thread.join(0.1 if sys.argv[1] == "libarchive" else None)
            return super().readinto(buffer)
"""

CLOSE_DURING_A_READ = """
    import lifeguard
    action = lambda: reader.close()
    reader = Reader(file := Slow(TAR))
    try:
        while True:
            assert next(reader) in FILES
            if file.reads >= 3:
                file.thread.join()
    except lifeguard.ClosedError:
        print("closed")
"""

TWO_THREADS = """
    found = []
    action = lambda: found.extend(reader)
    reader = Reader(file := Slow(TAR))
    found.extend(reader)
    file.thread.join()
    reader.close()
    print(sorted(found) == sorted(FILES))
"""

DROPPED = """
    gc.disable()
    print(weakref.ref(Reader(io.BytesIO(TAR)))() is None)
"""


def test_what_it_writes_is_read_by_itself_and_by_tarfile():
    code = """
    with Reader(io.BytesIO(TAR)) as reader, tarfile.open(fileobj=io.BytesIO(TAR)) as tar:
        print(list(reader) == [(each.name, tar.extractfile(each).read()) for each in tar] == FILES)
    """
    assert run_clean(PRELUDE + code, "libarchive") == ["True"]


def test_a_writer_that_is_dropped_or_left_to_the_exit_still_writes_its_last_block():
    code = """
    Writer(out := io.BytesIO()).add("a", b"b")
    print(len(out.getvalue()))
    class Counter:
        def write(self, data):
            print(len(data))
            return len(data)
    writer = Writer(Counter())
    writer.add("a", b"b")
    """
    assert run_clean(PRELUDE + code, "libarchive") == ["10240", "10240"]


def test_errors_of_the_file_and_of_the_format_reach_the_caller():
    code = """
    class Broken(io.BytesIO):
        def readinto(self, buffer):
            return super().readinto(buffer) if self.tell() < 20000 else 1 // 0
    for file in Broken(TAR), io.BytesIO(TAR[:20000]), io.BytesIO(b"no tar" * 1000):
        try:
            with Reader(file) as reader:
                list(reader)
        except Exception as error:
            print(type(error).__name__)
    """
    lines = run_clean(PRELUDE + code, "libarchive")
    assert lines == ["ZeroDivisionError", "ArchiveError", "ArchiveError"]


def test_close_during_a_read():
    assert run_clean(PRELUDE + CLOSE_DURING_A_READ, "libarchive") == ["closed"]


def test_control_close_during_a_read_crashes():
    assert run(PRELUDE + CLOSE_DURING_A_READ, "libarchive_plain").returncode < 0


def test_two_threads_share_a_reader():
    assert run_clean(PRELUDE + TWO_THREADS, "libarchive") == ["True"]


def test_control_two_threads_corrupt_a_reader():
    result = run(PRELUDE + TWO_THREADS, "libarchive_plain")
    assert result.returncode < 0 or "ArchiveError" in result.stderr


def test_a_dropped_reader_is_freed_at_once():
    assert run_clean(PRELUDE + DROPPED, "libarchive") == ["True"]


def test_control_its_callback_keeps_a_dropped_reader():
    assert run_clean(PRELUDE + DROPPED, "libarchive_plain") == ["False"]
