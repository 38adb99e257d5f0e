"""The binding in examples/drawing.py, and the same steps in plain ctypes."""

import pytest

from tests.binding.conftest import needs_library
from tests.children import run, run_clean

pytest.importorskip("numpy")
pytestmark = needs_library("cairo")

# An image of this size has a mapping of its own, which is gone as soon as it is freed.
PRELUDE = """
    import gc, io, sys, threading, weakref
    import numpy as np
    import lifeguard
    from examples import drawing
    from examples.drawing import Context, Image, Pdf
    SIZE, BLUE = 1024, 0xFF0000FF
    def blue():
        return np.full((SIZE, SIZE), BLUE, np.uint32)
"""
OWN_MAPPINGS = {"MALLOC_MMAP_THRESHOLD_": "65536", "OPENBLAS_NUM_THREADS": "1"}


def test_the_example(tmp_path):
    code = "import runpy; runpy.run_path('examples/drawing.py', run_name='__main__')"
    assert run_clean(code, tmp_path / "out.png") == ["the centre is #ff000080"]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_pixels_outlast_their_surface():
    code = """
    with Image(SIZE, SIZE) as surface, Context(surface) as context:
        context.use_colour(0, 0, 1)
        context.fill(0, 0, SIZE, SIZE)
        row = surface.pixels()[-1]
    print((row == BLUE).all(), surface.handle.destroyed)
    del row
    print(surface.handle.destroyed)
    """
    assert run_clean(PRELUDE + code, env=OWN_MAPPINGS) == ["True False", "True"]


def test_control_pixels_crash_without_a_view():
    code = """
    import ctypes
    surface = drawing.image_create(0, SIZE, SIZE)
    memory = (ctypes.c_uint32 * SIZE**2).from_address(drawing.image_get_data(surface))
    row = np.frombuffer(memory, np.uint32)[-SIZE:]
    drawing.surface_destroy(surface)
    print((row == BLUE).all())
    """
    assert run(PRELUDE + code, env=OWN_MAPPINGS).returncode < 0


RESTORED_SOURCE = """
    with Image(SIZE, SIZE) as target, Context(target) as context:
        with Image(SIZE, SIZE, pixels := blue()) as source:
            context.use_surface(source)
        pixels = weakref.ref(pixels)
        context.save()
        context.use_colour(1, 0, 0)
        context.restore()
        context.fill(0, 0, SIZE, SIZE)
        print((target.pixels() == BLUE).all(), pixels() is None)
        context.use_colour(1, 0, 0)
        print(pixels() is None)
"""
HELD_PDF = """
    with Pdf(file := io.BytesIO(), 100, 100) as page:
        context = Context(page)
    context.fill(0, 0, 10, 10)
    context.close()
    print(file.getvalue()[:4], file.getvalue()[-6:])
"""
NO_NOTIFICATION = """
    drawing.surface_set_user_data = lambda *_: 0
    callback = lifeguard.Handle.callback
    lifeguard.Handle.callback = lambda *args, destroy_notify=False, **options: (
        destroy_notify or callback(*args, **options)
    )
"""


def test_pixels_last_as_long_as_cairo_has_their_surface():
    assert run_clean(PRELUDE + RESTORED_SOURCE, env=OWN_MAPPINGS) == ["True False", "True"]


def test_control_a_restored_source_crashes_without_the_notification():
    assert run(PRELUDE + NO_NOTIFICATION + RESTORED_SOURCE, env=OWN_MAPPINGS).returncode < 0


def test_a_pdf_that_cairo_still_holds_is_written_whole():
    assert run_clean(PRELUDE + HELD_PDF) == [r"b'%PDF' b'%%EOF\n'"]


def test_control_without_the_notification_the_pdf_is_refused_aloud():
    assert (
        "C called back, but 'stream' is closed" in run(PRELUDE + NO_NOTIFICATION + HELD_PDF).stderr
    )


def test_the_exit_writes_a_pdf_before_it_closes_the_file(tmp_path):
    code = """
    older = Context(Image(1, 1))
    file = open(sys.argv[1], "wb")
    page = Pdf(file, 100, 100)
    page.handle.need("file", closer := lifeguard.Handle(file, lambda file: file.close()))
    context = Context(page)
    context.fill(0, 0, 10, 10)
    older.use_surface(page)
    """
    assert run_clean(PRELUDE + code, tmp_path / "out.pdf") == []
    assert (tmp_path / "out.pdf").read_bytes().endswith(b"%%EOF\n")


def test_a_full_disk_or_ctrl_c_comes_out_of_the_call_that_was_writing():
    code = """
    class Failing:
        def write(self, data):
            raise error
    for error in OSError("disk full"), KeyboardInterrupt():
        with Image(8, 8) as image:
            try:
                drawing.surface_write_png(image, drawing.writer(image.handle, Failing()), None)
            except BaseException as raised:
                print(raised is error)
    """
    assert run_clean(PRELUDE + code) == ["True", "True"]


def test_closing_everything_while_threads_draw():
    code = """
    from tests.waiting import until

    def draw():
        try:
            while True:
                with Image(256, 256, np.full((256, 256), BLUE, np.uint32)) as source:
                    sources.append(source)
                    context.use_surface(source)
                context.fill(0, 0, 256, 256)
                assert target.pixels()[255, 255] == BLUE
                drawn.set()
        except lifeguard.ClosedError:
            pass

    for turn in range(30):
        target, sources, drawn = Image(256, 256), [], threading.Event()
        context = Context(target)
        threads = [threading.Thread(target=draw) for _ in range(3)]
        for thread in threads:
            thread.start()
        drawn.wait()
        for each in [target, context][:: 1 if turn % 2 else -1]:
            each.close()
        for thread in threads:
            thread.join()
        until(lambda: all(each.handle.destroyed for each in [target, context, *sources]))
    """
    assert run_clean(PRELUDE + code, env=OWN_MAPPINGS) == []
