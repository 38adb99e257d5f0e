"""The example service, with what the tests need to see inside a worker."""

import asyncio
import functools
import os
import weakref
from contextlib import asynccontextmanager

from fastapi import Request

import lifeguard
from examples import service
from lifeguard.ort import InferenceSession
from tests.ort import models
from tests.ort.runs import native_runs

app = service.app

# Loaded at import: under --preload that is in the master, and the workers inherit them.
preloaded = {
    mode: lifeguard.Slot(InferenceSession(models.tiny(), name=mode, after_fork=mode))
    for mode in ("reload", "reuse")
}
natives = weakref.WeakSet()
load = service.load


def note(event):
    os.write(2, f"event {os.getpid()} {event}\n".encode())


async def load_and_track(name):
    session = await load(name)
    natives.add(session._sess)
    return session


@asynccontextmanager
async def lifespan(app):
    async with service.lifespan(app) as state:
        # A chain of owners, with a run at the end of it that only the shutdown will stop.
        device = lifeguard.Handle("device", note)
        stream = lifeguard.Handle("stream", note, owner=device)
        state["background"] = session = InferenceSession(models.slow(), owner=stream)
        weakref.finalize(session._sess, note, "session")
        note("ready")
        yield state


service.load = load_and_track
app.router.lifespan_context = lifespan
if os.environ.get("WITHOUT_SHUTDOWN"):
    report = lifeguard.ShutdownReport([], [], [])
    lifeguard.ashutdown = functools.partial(asyncio.sleep, 0, report)


@app.get("/worker")
async def worker(request: Request):
    with request.state.model.slot.current() as share:
        name = share.handle.name
    return {"pid": os.getpid(), "model": name, "loaded": len(natives), "runs": native_runs()}


@app.post("/background")
async def background(request: Request):
    run = request.state.background.submit(None, models.FOREVER)
    run.add_done_callback(lambda run: note(type(run.exception()).__name__))


@app.post("/preloaded/{mode}")
async def run_preloaded(mode: str):
    with preloaded[mode].lease() as session:
        return (await session.arun(None, models.FEED))[0].tolist()


@app.post("/unwatched")
async def unwatched(request: Request, feed: dict):
    """The control: a handler that does not look out for a disconnect."""
    with request.state.model.slot.lease() as session:
        await session.arun(None, feed, timeout=20)
