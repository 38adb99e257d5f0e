"""Noticing builds of ONNX Runtime that are installed over each other.

Each build is a distribution of its own name, and all of them write the same `onnxruntime` folder.
pip does not object, so the last one silently takes the others' providers away.
"""

import importlib.metadata
import re

_BUILD = re.compile(
    r"onnxruntime(-(armnn|azure|cann|coreml|directml|gpu|migraphx|openvino|qnn|rocm|silicon"
    r"|training|training-cpu|vitisai|webgpu|windowsml))?"
)


def conflict() -> str | None:
    """Describe the clash and its cure, if there is one."""
    builds = sorted(_installed())
    if len(builds) < 2:
        return None
    wanted = builds[1] if len(builds) == 2 and builds[0] == "onnxruntime" else "THE-ONE-YOU-WANT"
    return (
        f"{' and '.join(builds)} are installed over each other, so providers may be missing. Run: "
        f"pip uninstall -y {' '.join(builds)} && pip install {wanted}, and from then on install "
        "lifeguard without its ort extra"
    )


def _installed() -> set[str]:
    found = set()
    for distribution in importlib.metadata.distributions():
        name = re.sub(r"[-_.]+", "-", distribution.name or "").lower()
        if not name.startswith(("onnxruntime", "ort-")):
            continue
        # Plug-ins have such names too, and files of their own. Not every installer lists the files.
        files = [path.as_posix() for path in distribution.files or ()]
        if "onnxruntime/__init__.py" in files or (
            _BUILD.fullmatch(name) and not any(path.endswith("/__init__.py") for path in files)
        ):
            found.add(name)
    return found
