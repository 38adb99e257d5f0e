"""Builds the C gate. Without a compiler the install goes on, and the Python twin is used."""

from setuptools import Extension, setup

setup(ext_modules=[Extension("lifeguard._gate._c", ["lifeguard/_gate/_c.c"], optional=True)])
