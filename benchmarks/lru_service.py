"""The example service with functools.lru_cache in place of its Cache, for `serving.py`."""

import asyncio
import functools
from contextlib import asynccontextmanager

from examples import service

# isort: split
import onnxruntime


class Session(onnxruntime.InferenceSession):
    async def arun(self, names, feed, timeout=None):
        return await asyncio.to_thread(self.run, names, feed)


class LruCache:
    def __init__(self):
        self.get = functools.lru_cache(maxsize=3)(self.load)

    def load(self, path):
        return Session(path)

    @asynccontextmanager
    async def alease(self, path):
        yield await asyncio.to_thread(self.get, path)

    async def aclose(self, timeout):
        self.get.cache_clear()


service.open_cache = LruCache
app = service.app
