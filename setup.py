"""Builds the C gate. Without a compiler the install goes on, and the Python twin is used."""

from glob import glob

from setuptools import Extension, setup

gate = Extension(
    "lifeguard._gate._c",
    sorted(glob("lifeguard/_gate/c/*.c")),
    depends=["lifeguard/_gate/c/gate.h"],
    optional=True,
)
setup(ext_modules=[gate])
