"""Prints lifeguard/ort/_runtime/slots.py, derived from ONNX Runtime's C header.

    python scripts/derive_ort_slots.py onnxruntime_c_api.h > lifeguard/ort/_runtime/slots.py

The C API is one struct of function pointers, so a function is known by its position alone. The
wheels carry no header; the release archives and conda-forge's onnxruntime-cpp do. To bind another
function, add it to FUNCTIONS and run this again. Needs `cc` and pycparser.

Set ORT_C_API_HEADER to the header's path, and the tests check the positions against it.
"""

import argparse
import json
import re
import subprocess
from pathlib import Path

from pycparser import CParser, c_ast

# The oldest table that is asked for. Version N first shipped in ONNX Runtime 1.N.
API_VERSION = 17

# Functions that are used if the library has them, and the version that added each.
LATER = {"SessionOptionsSetLoadCancellationFlag": 22}

FUNCTIONS = """
    GetErrorCode GetErrorMessage ReleaseStatus
    CreateThreadingOptions SetGlobalIntraOpNumThreads SetGlobalInterOpNumThreads
    ReleaseThreadingOptions CreateEnvWithGlobalThreadPools ReleaseEnv
    CreateSessionOptions DisablePerSessionThreads SetSessionGraphOptimizationLevel
    DisableCpuMemArena DisableMemPattern SetSessionLogSeverityLevel AddSessionConfigEntry
    ReleaseSessionOptions CreateSession CreateSessionFromArray ReleaseSession
    SessionGetInputCount SessionGetInputName SessionGetInputTypeInfo
    SessionGetOutputCount SessionGetOutputName SessionGetOutputTypeInfo
    SessionGetOverridableInitializerCount SessionGetOverridableInitializerName
    SessionGetOverridableInitializerTypeInfo
    GetOnnxTypeFromTypeInfo CastTypeInfoToTensorInfo ReleaseTypeInfo
    GetTensorElementType GetDimensionsCount GetDimensions GetSymbolicDimensions
    GetAllocatorWithDefaultOptions AllocatorGetInfo AllocatorFree
    CreateRunOptions RunOptionsSetTerminate ReleaseRunOptions Run
    CreateAllocator AllocatorAlloc ReleaseAllocator AddRunConfigEntry
    RunOptionsSetRunLogSeverityLevel CreateTensorWithDataAsOrtValue CreateTensorAsOrtValue
    GetResizedStringTensorElementBuffer GetTensorTypeAndShape ReleaseTensorTypeAndShapeInfo
    GetTensorMutableData GetStringTensorDataLength GetStringTensorContent ReleaseValue
    SessionOptionsSetLoadCancellationFlag
""".split()  # noqa: SIM905

# Stands in for the system headers, which use extensions that pycparser cannot read.
PRELUDE = """
#define __attribute__(x)
typedef int bool, size_t, int32_t, int64_t, uint8_t, uint32_t, uint64_t;
typedef char ORTCHAR_T;
"""

POINTERS = {"OrtStatus": "status", "char": "text", "ORTCHAR_T": "path"}
VALUES = {"OrtStatusPtr": "status", "void": "void", "bool": "bool", "int": "int", "size_t": "size"}

TEMPLATE = '''\
"""Positions and signatures in the C API's function table.

Written by scripts/derive_ort_slots.py from onnxruntime_c_api.h. Do not edit.
"""

API_VERSION = {version}

# name: the version that added it
LATER = {later}

# name: (slot, result, arguments)
SLOTS = {{
{rows}
}}'''


def parse(header):
    """Return the members of struct OrtApi, in order, and the names of the header's enums."""
    source = re.sub(r"(?m)^#(include|pragma|define ORTCHAR_T) .*$", "", header)
    plain = subprocess.run(
        ["cc", "-E", "-P", "-x", "c", "-"],
        input=PRELUDE + source,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        check=True,
    ).stdout
    nodes = CParser().parse(plain).ext
    enums = {node.name for node in nodes if isinstance(getattr(node.type, "type", 0), c_ast.Enum)}
    for node in nodes:
        if isinstance(node.type, c_ast.Struct) and node.type.name == "OrtApi" and node.type.decls:
            return node.type.decls, enums
    raise SystemExit("the header does not define struct OrtApi")


def kind(node, enums):
    """Name the ctypes type that a C type is passed as."""
    if isinstance(node, c_ast.PtrDecl | c_ast.ArrayDecl):
        target = getattr(node.type.type, "names", [None])[0]
        return POINTERS.get(target, "ptr")
    if isinstance(node.type, c_ast.Enum) or node.type.names[0] in enums:
        return "int"
    return VALUES[node.type.names[0]]


def render(header):
    members, enums = parse(header)
    if missing := set(FUNCTIONS) - {member.name for member in members}:
        raise SystemExit(f"the header lacks {', '.join(sorted(missing))}")
    rows = []
    for slot, member in enumerate(members):
        if member.name in FUNCTIONS:
            function = member.type.type
            arguments = " ".join(kind(each.type, enums) for each in function.args.params)
            result = kind(function.type, enums)
            rows.append(f'    "{member.name}": ({slot}, "{result}", "{arguments}"),')
    return TEMPLATE.format(version=API_VERSION, later=json.dumps(LATER), rows="\n".join(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("header", type=Path, help="the path of onnxruntime_c_api.h")
    print(render(parser.parse_args().header.read_text(encoding="utf-8")))
