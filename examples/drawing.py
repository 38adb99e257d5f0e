"""A complete binding of a corner of cairo. See docs/wrapping.md.

    python examples/drawing.py picture.png

Any object here can be closed or dropped in any order, from any thread, while it is in use.
"""

import sys
from ctypes import CFUNCTYPE, byref, c_char_p, c_double, c_int, c_uint, c_void_p, string_at
from ctypes.util import find_library

import numpy as np

import lifeguard

cairo = lifeguard.Library(find_library("cairo") or "libcairo.so.2")

NOTIFY = CFUNCTYPE(None, c_void_p)
WRITE = CFUNCTYPE(c_int, c_void_p, c_void_p, c_uint)


def declare(name, restype, *argtypes):
    return cairo.function(f"cairo_{name}", restype, argtypes)


image_create = declare("image_surface_create", c_void_p, c_int, c_int, c_int)
image_create_for_data = declare("image_surface_create_for_data", c_void_p, c_void_p, *[c_int] * 4)
image_get_data = declare("image_surface_get_data", c_void_p, c_void_p)
pdf_create = declare("pdf_surface_create_for_stream", c_void_p, WRITE, c_void_p, c_double, c_double)
surface_destroy = declare("surface_destroy", None, c_void_p)
surface_flush = declare("surface_flush", None, c_void_p)
surface_set_user_data = declare("surface_set_user_data", c_int, *[c_void_p] * 3, NOTIFY)
surface_status = declare("surface_status", c_int, c_void_p)
surface_write_png = declare("surface_write_to_png_stream", c_int, c_void_p, WRITE, c_void_p)
create = declare("create", c_void_p, c_void_p)
destroy = declare("destroy", None, c_void_p)
status = declare("status", c_int, c_void_p)
status_to_string = declare("status_to_string", c_char_p, c_int)
save = declare("save", None, c_void_p)
restore = declare("restore", None, c_void_p)
set_source_rgb = declare("set_source_rgb", None, c_void_p, *[c_double] * 3)
set_source_surface = declare("set_source_surface", None, c_void_p, c_void_p, c_double, c_double)
rectangle = declare("rectangle", None, c_void_p, *[c_double] * 4)
fill = declare("fill", None, c_void_p)

ARGB32 = 0  # one uint32 for each pixel, with no padding between rows
WRITE_ERROR = 11
KEY = c_int()  # cairo files user data under an address

# cairo's objects are not thread-safe, and a context reaches into its surfaces. So all share a lock.
LOCK = lifeguard.Lock()


class CairoError(Exception):
    pass


def check(code):
    if code:
        raise CairoError(status_to_string(code).decode())


def writer(handle, file):
    """A function pointer that writes to `file`. What that raises comes out of cairo's call."""

    def write(_closure, data, size):
        file.write(string_at(data, size))
        return 0

    return handle.callback(WRITE, write, error=WRITE_ERROR)


class Surface(lifeguard.Closeable):
    """cairo counts the references to a surface, so a context may use it after our close."""

    def __init__(self, pointer, needs=()):
        self.handle = lifeguard.Handle(
            pointer, surface_destroy, name="surface", needs=needs, lock=LOCK
        )
        if code := surface_status(self):  # cairo reports a failure in the object that it returns
            self.close()
            check(code)
        # What the handle keeps and needs now lasts until cairo has finished with the surface.
        notify = self.handle.callback(NOTIFY, destroy_notify=True)
        check(surface_set_user_data(self, byref(KEY), pointer, notify))


class Pdf(Surface):
    """A page, which is written to `file` when the surface and its contexts are all closed."""

    def __init__(self, file, width, height):
        with lifeguard.Scope("stream") as stream:  # cairo wants the callback before the surface
            super().__init__(pdf_create(writer(stream, file), None, width, height), needs=[stream])


class Image(Surface):
    """With `pixels`, a uint32 array of that size, it is drawn in that array's memory."""

    def __init__(self, width, height, pixels=None):
        self.shape = height, width
        if pixels is None:
            pointer = image_create(ARGB32, width, height)
        elif pixels.shape == self.shape and pixels.dtype == np.uint32 and pixels.flags.carray:
            pointer = image_create_for_data(pixels.ctypes.data, ARGB32, width, height, 4 * width)
        else:
            raise ValueError(f"pixels must be a writable, contiguous {self.shape} array of uint32")
        super().__init__(pointer)
        self.handle.keep("pixels", pixels)  # cairo has only their address

    def pixels(self):
        """The image as an array, without a copy. Its memory lasts as long as the array does."""
        height, width = self.shape
        with self.handle.lease() as surface:
            surface_flush(surface)
            memory = self.handle.view(4 * width * height, address=image_get_data(surface))
        return np.frombuffer(memory, np.uint32).reshape(self.shape)

    def save(self, path):
        with open(path, "wb") as file, lifeguard.Scope("stream") as stream:
            check(surface_write_png(self, writer(stream, file), None))


class Context(lifeguard.Closeable):
    """Fills rectangles of `target` from its source, which is a colour or another surface."""

    def __init__(self, target):
        self.handle = lifeguard.Handle(create(target), destroy, name="context", lock=LOCK)

    def use_colour(self, red, green, blue):
        set_source_rgb(self, red, green, blue)

    def use_surface(self, source, x=0, y=0):
        set_source_surface(self, source, x, y)

    def save(self):
        save(self)

    def restore(self):
        """Go back to the source that it had at `save`."""
        restore(self)

    def fill(self, x, y, width, height):
        with self.handle.lease() as context:
            rectangle(context, x, y, width, height)
            fill(context)
            check(status(context))


def main(path):
    with Image(256, 256) as picture, Context(picture) as context:
        context.use_colour(1, 1, 1)
        context.fill(0, 0, 256, 256)

        ramp = np.tile(np.arange(128, dtype=np.uint32) * 2 + 0xFF000000, (128, 1))
        with Image(128, 128, ramp) as gradient:
            context.use_surface(gradient, 64, 64)
        del ramp
        context.fill(64, 64, 128, 128)  # the gradient is closed, and cairo still has its pixels

        picture.save(path)
        pixels = picture.pixels()
    print(f"the centre is #{pixels[128, 128]:08x}")  # the picture is closed, and the array valid


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "picture.png")
