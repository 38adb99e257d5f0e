"""emitter.c, through ctypes or cffi."""

import ctypes
from ctypes import c_int, c_void_p

import cffi

from lifeguard import Handle, Library

LISTENER = ctypes.CFUNCTYPE(c_int, c_int)
TYPES = {
    "emitter_new": (c_void_p, []),
    "emitter_listen": (None, [c_void_p, LISTENER]),
    "emitter_emit": (c_int, [c_void_p, c_int]),
    "emitter_start": (None, [c_void_p]),
    "emitter_free": (None, [c_void_p]),
    "set_logger": (None, [LISTENER]),
    "log_event": (c_int, [c_int]),
    "start_logging": (None, []),
    "stop_logging": (None, []),
}
DECLARATIONS = """
    typedef int (*Listener)(int);
    void *emitter_new(void);
    void emitter_listen(void *, Listener);
    int emitter_emit(void *, int);
    void emitter_start(void *);
    void emitter_free(void *);
    void set_logger(Listener);
    int log_event(int);
    void start_logging(void);
    void stop_logging(void);
"""


class Binding:
    def __init__(self, path, flavour):
        if flavour == "ctypes":
            self.raw, self.listener = ctypes.CDLL(path), LISTENER
            for symbol, types in TYPES.items():
                function = getattr(self.raw, symbol)
                function.restype, function.argtypes = types
        else:
            ffi = cffi.FFI()
            ffi.cdef(DECLARATIONS)
            self.raw, self.listener = ffi.dlopen(str(path)), ffi.typeof("Listener")
        self.library = Library.wrap(self.raw)
        self.c = self.library.functions

    def emitter(self, function=None, **options):
        handle = Handle(self.c.emitter_new(), self.c.emitter_free, name="emitter", **options)
        if function is not None:
            self.listen(handle, function)
        return handle

    def listen(self, handle, function):
        self.c.emitter_listen(handle, handle.callback(self.listener, function))
