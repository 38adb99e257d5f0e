"""Paths with accents and spaces, which Windows takes as wide characters, and a real unload."""

import shutil
import sys

import pytest

from lifeguard.ort._runtime.library import bundled_library
from tests import children
from tests.ort import models


@pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="nothing is unloaded there")
def test_a_library_and_a_model_with_accents_and_spaces(tmp_path):
    folder = tmp_path / "mes modèles 模型"
    folder.mkdir()
    library, model = shutil.copy(bundled_library(), folder), folder / "café au lait.onnx"
    model.write_bytes(models.tiny())
    code = """
        import pathlib, sys
        from lifeguard._cli.drill.system import is_mapped
        from lifeguard.ort import InferenceSession, Runtime
        from tests.ort.models import FEED, X

        library, model = map(pathlib.Path, sys.argv[1:])
        for _ in range(3):
            with Runtime(library=library, threads=2, unload=True) as runtime:
                [output] = runtime.session(model).run(None, FEED)
                print((output == 2 * X).all(), is_mapped(library))
            print(is_mapped(library))
        with InferenceSession(model) as session:
            print((session.run(None, FEED)[0] == 2 * X).all())
    """
    assert children.run_clean(code, library, model) == [*["True True", "False"] * 3, "True"]
