"""A complete binding of a corner of cairo. See docs/wrapping.md.

    python examples/drawing.py picture.png

Any object here can be closed or dropped in any order, from any thread, while it is in use.
"""

import os
import sys
from ctypes import c_char_p, c_double, c_int, c_void_p
from ctypes.util import find_library

import numpy as np

import lifeguard

cairo = lifeguard.Library(find_library("cairo") or "libcairo.so.2")


def declare(name, restype, *argtypes):
    return cairo.function(f"cairo_{name}", restype, argtypes)


image_create = declare("image_surface_create", c_void_p, c_int, c_int, c_int)
image_create_for_data = declare("image_surface_create_for_data", c_void_p, c_void_p, *[c_int] * 4)
image_get_data = declare("image_surface_get_data", c_void_p, c_void_p)
surface_destroy = declare("surface_destroy", None, c_void_p)
surface_flush = declare("surface_flush", None, c_void_p)
surface_status = declare("surface_status", c_int, c_void_p)
surface_write_to_png = declare("surface_write_to_png", c_int, c_void_p, c_char_p)
create = declare("create", c_void_p, c_void_p)
destroy = declare("destroy", None, c_void_p)
status = declare("status", c_int, c_void_p)
status_to_string = declare("status_to_string", c_char_p, c_int)
set_source_rgb = declare("set_source_rgb", None, c_void_p, *[c_double] * 3)
set_source_surface = declare("set_source_surface", None, c_void_p, c_void_p, c_double, c_double)
rectangle = declare("rectangle", None, c_void_p, *[c_double] * 4)
fill = declare("fill", None, c_void_p)

ARGB32 = 0  # one uint32 for each pixel, with no padding between rows

# cairo's objects are not thread-safe, and a context reaches into its surfaces. So all share a lock.
LOCK = lifeguard.Lock()


class CairoError(Exception):
    pass


def check(code):
    if code:
        raise CairoError(status_to_string(code).decode())


class Surface(lifeguard.Closeable):
    """An image. With `pixels`, a uint32 array of that size, it is drawn in that array's memory."""

    def __init__(self, width, height, pixels=None):
        self.shape = height, width
        if pixels is None:
            pointer = image_create(ARGB32, width, height)
        elif pixels.shape == self.shape and pixels.dtype == np.uint32 and pixels.flags.carray:
            pointer = image_create_for_data(pixels.ctypes.data, ARGB32, width, height, 4 * width)
        else:
            raise ValueError(f"pixels must be a writable, contiguous {self.shape} array of uint32")
        self.handle = lifeguard.Handle(pointer, surface_destroy, name="surface", lock=LOCK)
        self.handle.keep("pixels", pixels)  # cairo has only their address
        if code := surface_status(self):  # cairo reports a failure in the object that it returns
            self.close()
            check(code)

    def pixels(self):
        """The image as an array, without a copy. Its memory lasts as long as the array does."""
        height, width = self.shape
        with self.handle.lease() as surface:
            surface_flush(surface)
            data = c_void_p(image_get_data(surface))
            memory = self.handle.view(4 * width * height, address=data)
        return np.frombuffer(memory, np.uint32).reshape(self.shape)

    def save(self, path):
        check(surface_write_to_png(self, os.fsencode(path)))


class Context(lifeguard.Closeable):
    """Fills rectangles of `target` from its source, which is a colour or another surface."""

    def __init__(self, target):
        with target.handle.lease() as surface:
            self.handle = lifeguard.Handle(
                create(surface), destroy, name="context", needs=[target], lock=LOCK
            )

    def use_colour(self, red, green, blue):
        with self.handle.lease() as context:
            self.handle.need("source", None)
            set_source_rgb(context, red, green, blue)

    def use_surface(self, source, x=0, y=0):
        with self.handle.lease() as context, source.handle.lease() as surface:
            self.handle.need("source", source)  # first, as it may be refused
            set_source_surface(context, surface, x, y)

    def fill(self, x, y, width, height):
        with self.handle.lease() as context:
            rectangle(context, x, y, width, height)
            fill(context)
            check(status(context))


def main(path):
    with Surface(256, 256) as picture, Context(picture) as context:
        context.use_colour(1, 1, 1)
        context.fill(0, 0, 256, 256)

        ramp = np.tile(np.arange(128, dtype=np.uint32) * 2 + 0xFF000000, (128, 1))
        with Surface(128, 128, ramp) as gradient:
            context.use_surface(gradient, 64, 64)
        del ramp
        context.fill(64, 64, 128, 128)  # the gradient is closed, and the context still needs it

        picture.save(path)
        pixels = picture.pixels()
    print(f"the centre is #{pixels[128, 128]:08x}")  # the picture is closed, and the array valid


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "picture.png")
