"""Builds the C extensions. Without a compiler the install goes on, and Python does their work."""

import os
import sys
from glob import glob

from setuptools import Extension, setup

# A wheel that is built for others must not lose them silently.
optional = "CIBUILDWHEEL" not in os.environ

gate = Extension(
    "lifeguard._gate._c",
    sorted(glob("lifeguard/_gate/c/*.c")),
    depends=["lifeguard/_gate/c/gate.h"],
    optional=optional,
)
run = Extension("lifeguard.ort._runtime._run", ["lifeguard/ort/_runtime/_run.c"], optional=optional)
backstop = Extension(
    "lifeguard._platform._backstop",
    ["lifeguard/_platform/_backstop.c"],
    libraries=["rt"],
    optional=optional,
)
setup(ext_modules=[gate, run, backstop] if sys.platform == "linux" else [gate, run])
