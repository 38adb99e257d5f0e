"""The script that derives the function table's slots."""

import os
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from lifeguard.ort._runtime import slots
from tests.children import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(scope="module")
def script():
    pytest.importorskip("pycparser")
    return runpy.run_path(str(ROOT / "scripts" / "derive_ort_slots.py"))


@pytest.fixture
def header():
    if not (path := os.environ.get("ORT_C_API_HEADER")):
        pytest.skip("set ORT_C_API_HEADER to the path of onnxruntime_c_api.h")
    return Path(path)


def test_the_table_holds_what_the_script_lists(script):
    assert set(slots.SLOTS) == set(script["FUNCTIONS"])
    assert script["API_VERSION"] == slots.API_VERSION


def test_positions_count_every_member_and_no_comment(script):
    members = "".join(f"OrtStatus* (*{name})(int a);\n" for name in script["FUNCTIONS"][1:])
    header = f"""
        typedef struct OrtStatus OrtStatus;
        typedef enum Code {{ OK }} Code;
        #define RELEASE(X) void (*Release##X)(void* it)
        struct OrtApi {{
            RELEASE(Unused);
            // RELEASE(Commented);
            Code (*GetErrorCode)(const ORTCHAR_T* a, const char* b, char** c, size_t d);
            {members}
        }};
    """
    table = {}
    exec(script["render"](header), table)
    assert table["SLOTS"]["GetErrorCode"] == (1, "int", "path text ptr size")
    with pytest.raises(SystemExit, match="lacks Run"):
        script["render"](header.replace("(*Run)", "(*Walk)"))


def test_the_table_is_what_the_real_header_gives(script, header):
    derived = script["render"](header.read_text(encoding="utf-8"))
    assert Path(slots.__file__).read_text() == derived + "\n"


def test_the_compiler_agrees_with_every_slot(header):
    source = f'#include <stddef.h>\n#include "{header}"\n' + "".join(
        f'_Static_assert(offsetof(OrtApi, {name}) == {slot} * sizeof(void *), "{name}");\n'
        for name, (slot, _, _) in slots.SLOTS.items()
    )
    subprocess.run(["cc", "-fsyntax-only", "-x", "c", "-"], input=source, text=True, check=True)
