"""libarchive's declarations, and the reader of `libarchive.py` in plain ctypes."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_ssize_t, c_void_p
from ctypes.util import find_library

EOF, FATAL = 1, -30
REGULAR_FILE = 0o100644
READ = ctypes.CFUNCTYPE(c_ssize_t, c_void_p, c_void_p, POINTER(c_void_p))
WRITE = ctypes.CFUNCTYPE(c_ssize_t, c_void_p, c_void_p, c_void_p, c_size_t)

cdll = c = ctypes.CDLL(find_library("archive") or "libarchive.so.13")
for name, (restype, *argtypes) in {
    "error_string": (c_char_p, c_void_p),
    "entry_new": (c_void_p,),
    "entry_free": (None, c_void_p),
    "entry_pathname": (c_char_p, c_void_p),
    "entry_set_pathname": (None, c_void_p, c_char_p),
    "entry_set_mode": (None, c_void_p, c_int),
    "entry_set_size": (None, c_void_p, c_int64),
    "read_new": (c_void_p,),
    "read_free": (c_int, c_void_p),
    "read_support_format_tar": (c_int, c_void_p),
    "read_open": (c_int, c_void_p, c_void_p, c_void_p, READ, c_void_p),
    "read_next_header": (c_int, c_void_p, POINTER(c_void_p)),
    "read_data": (c_ssize_t, c_void_p, c_void_p, c_size_t),
    "write_new": (c_void_p,),
    "write_close": (c_int, c_void_p),
    "write_free": (c_int, c_void_p),
    "write_set_format_ustar": (c_int, c_void_p),
    "write_open": (c_int, c_void_p, c_void_p, c_void_p, WRITE, c_void_p),
    "write_header": (c_int, c_void_p, c_void_p),
    "write_data": (c_ssize_t, c_void_p, c_void_p, c_size_t),
}.items():
    function = getattr(cdll, f"archive_{name}")
    function.restype, function.argtypes = restype, argtypes


class ArchiveError(Exception):
    def __init__(self, message):
        super().__init__(message.decode(errors="replace") if type(message) is bytes else message)


class Reader:
    def __init__(self, file):
        self._file, self._error, self._ended = file, None, False
        self._archive = archive = c.archive_read_new()
        self._buffer, self._chunk = (ctypes.create_string_buffer(10240) for _ in range(2))
        self._callback = READ(self._read)
        c.archive_read_support_format_tar(archive)
        self._check(archive, c.archive_read_open(archive, None, None, self._callback, None))

    def close(self):
        archive, self._archive = self._archive, None
        c.archive_read_free(archive)

    def _read(self, _archive, _data, out):
        try:
            out[0] = ctypes.addressof(self._buffer)
            return self._file.readinto(self._buffer)
        except Exception as error:
            self._error = error
            return FATAL

    def _check(self, archive, code):
        if code < 0:
            error, self._error = self._error, None
            raise error or ArchiveError(c.archive_error_string(archive))
        return code

    def __iter__(self):
        return self

    def __next__(self):
        entry = c_void_p()
        if (archive := self._archive) is None:
            raise ValueError("the reader is closed")
        code = EOF if self._ended else c.archive_read_next_header(archive, byref(entry))
        if self._check(archive, code) == EOF:
            self._ended = True
            raise StopIteration
        name, chunk, chunks = c.archive_entry_pathname(entry), self._chunk, []
        while size := self._check(archive, c.archive_read_data(archive, chunk, len(chunk))):
            chunks.append(chunk[:size])
        return name.decode(), b"".join(chunks)
