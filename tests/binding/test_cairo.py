"""The binding in examples/drawing.py, and the same steps in plain ctypes."""

import pytest

from tests.binding.conftest import needs_library
from tests.children import run, run_clean

pytest.importorskip("numpy")
pytestmark = needs_library("cairo")

# An image of this size has a mapping of its own, which is gone as soon as it is freed.
PRELUDE = """
    import gc, sys, threading
    import numpy as np
    import lifeguard
    from examples import drawing
    from examples.drawing import Context, Surface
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
    with Surface(SIZE, SIZE) as surface, Context(surface) as context:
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


def test_a_context_needs_its_current_source_and_no_other():
    code = """
    with Surface(SIZE, SIZE) as target, Context(target) as context:
        sources = [Surface(SIZE, SIZE, blue()) for _ in range(2)]  # both newer than the context
        for source in sources:
            context.use_surface(source)
            source.close()
            context.fill(0, 0, SIZE, SIZE)
            print((target.pixels() == BLUE).all(), [each.handle.destroyed for each in sources])
        context.use_colour(0, 0, 0)
        print(source.handle.destroyed)
    """
    lines = run_clean(PRELUDE + code, env=OWN_MAPPINGS)
    assert lines == ["True [False, False]", "True [True, False]", "True"]


def test_control_a_closed_source_crashes_without_need():
    code = """
    with Surface(SIZE, SIZE) as target, Context(target) as context:
        with Surface(SIZE, SIZE, blue()) as source:
            drawing.set_source_surface(context, source, 0, 0)
        context.fill(0, 0, SIZE, SIZE)
    """
    assert run(PRELUDE + code, env=OWN_MAPPINGS).returncode < 0


def test_closing_everything_while_threads_draw():
    code = """
    from tests.waiting import until

    def draw():
        try:
            while True:
                with Surface(256, 256, np.full((256, 256), BLUE, np.uint32)) as source:
                    sources.append(source)
                    context.use_surface(source)
                context.fill(0, 0, 256, 256)
                assert target.pixels()[255, 255] == BLUE
                drawn.set()
        except lifeguard.ClosedError:
            pass

    for turn in range(30):
        target, sources, drawn = Surface(256, 256), [], threading.Event()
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
