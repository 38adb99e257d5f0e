"""Reading and writing tar files through Python file objects. `libarchive_plain` is its control."""

import ctypes
from ctypes import byref, c_void_p

import lifeguard
from tests.binding.bindings.libarchive_plain import (
    EOF,
    FATAL,
    READ,
    REGULAR_FILE,
    WRITE,
    ArchiveError,
    cdll,
)

c = lifeguard.Library.wrap(cdll).functions


class Reader(lifeguard.Closeable):
    """Yields each file's name and contents. Any number of threads may share it."""

    def __init__(self, file):
        self._file, self._ended = file, False
        self.handle = lifeguard.Handle(
            c.archive_read_new(), c.archive_read_free, name="reader", lock=lifeguard.Lock()
        )
        self._buffer, self._chunk = (ctypes.create_string_buffer(10240) for _ in range(2))
        self.handle.keep("buffer", self._buffer)
        try:
            read = self.handle.callback(READ, self._read, error=FATAL)  # zero would end the file
            with self.handle.lease() as archive:
                c.archive_read_support_format_tar(archive)
                self._check(archive, c.archive_read_open(archive, None, None, read, None))
        except BaseException:
            self.close()
            raise

    def _read(self, _archive, _data, out):
        out[0] = ctypes.addressof(self._buffer)
        return self._file.readinto(self._buffer)

    def _check(self, archive, code):
        if code < 0:
            raise ArchiveError(c.archive_error_string(archive))
        return code

    def __iter__(self):
        return self

    def __next__(self):
        entry = c_void_p()
        with self.handle.lease() as archive:  # the entry is valid only until the next one is read
            code = EOF if self._ended else c.archive_read_next_header(archive, byref(entry))
            if self._check(archive, code) == EOF:
                self._ended = True
                raise StopIteration
            name, chunk, chunks = c.archive_entry_pathname(entry), self._chunk, []
            while size := self._check(archive, c.archive_read_data(archive, chunk, len(chunk))):
                chunks.append(chunk[:size])
        return name.decode(), b"".join(chunks)


class Writer(lifeguard.Closeable):
    def __init__(self, file):
        # The destructor writes the last block. A method would be gone by then if this was dropped.
        def write(_archive, _data, buffer, size):
            return file.write(ctypes.string_at(buffer, size))

        self.handle = lifeguard.Handle(
            c.archive_write_new(), _finish, name="writer", lock=lifeguard.Lock()
        )
        c.archive_write_set_format_ustar(self)
        c.archive_write_open(self, None, None, self.handle.callback(WRITE, write, error=-1), None)

    def add(self, name, data):
        with (
            self.handle.lease() as archive,
            lifeguard.Handle(c.archive_entry_new(), c.archive_entry_free) as entry,
        ):
            c.archive_entry_set_pathname(entry, name.encode())
            c.archive_entry_set_mode(entry, REGULAR_FILE)
            c.archive_entry_set_size(entry, len(data))
            if c.archive_write_header(archive, entry) < 0 or (
                c.archive_write_data(archive, data, len(data)) < 0
            ):
                raise ArchiveError(c.archive_error_string(archive))


def _finish(archive):
    try:
        if c.archive_write_close(archive) < 0:
            raise ArchiveError("cannot write the end of the archive")
    finally:
        c.archive_write_free(archive)
