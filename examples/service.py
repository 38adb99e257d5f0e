"""An ONNX model behind HTTP, with deadlines, hot swap and a clean stop. See docs/serving.md.

    MODEL_DIR=models uvicorn examples.service:app

MODEL_DIR holds .onnx files, and a text file `current` with the name of the one to serve.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request

import lifeguard
from lifeguard.ort import InferenceSession

FOLDER = Path(os.environ["MODEL_DIR"])
CURRENT = FOLDER / "current"

log = logging.getLogger("uvicorn.error")


async def load(name: str) -> InferenceSession:
    if name not in [path.name for path in FOLDER.glob("*.onnx")]:
        raise FileNotFoundError(f"there is no model {name!r}")
    return await asyncio.to_thread(InferenceSession, FOLDER / name)


class Model:
    """This worker's model. A request reaches only one worker, so CURRENT tells the others."""

    def __init__(self, name: str, session: InferenceSession) -> None:
        self.slot = lifeguard.Slot(session)
        self.wanted = name
        self.changing = asyncio.Lock()

    async def swap(self, name: str) -> None:
        async with self.changing:
            session = await load(name)  # if this fails, the old version goes on serving
            draft = FOLDER / f".current.{os.getpid()}"
            draft.write_text(name)
            draft.replace(CURRENT)
            self.slot.swap(session)  # runs in flight finish on the old version
            self.wanted = name

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            async with self.changing:
                try:
                    if (name := CURRENT.read_text().strip()) != self.wanted:
                        self.wanted = name  # first, so that a bad model is tried only once
                        self.slot.swap(await load(name))
                except Exception as error:
                    log.error("keeping the old model: %s", error)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Model]]:
    name = CURRENT.read_text().strip()
    model = Model(name, await load(name))
    following = asyncio.create_task(model.follow())
    try:
        yield {"model": model}
    finally:
        following.cancel()
        # uvicorn dies by the SIGTERM that stopped it, so atexit will not do this.
        report = await lifeguard.ashutdown()
        log.info("destroyed %s, abandoned %s", report.destroyed, report.abandoned)


app = FastAPI(lifespan=lifespan)


@app.post("/run")
async def run(
    request: Request,
    feed: dict[str, list[Any]],
    timeout: Annotated[float, Query(gt=0, le=20)] = 5,
) -> list[Any]:
    with request.state.model.slot.lease() as session:
        running = asyncio.create_task(session.arun(None, feed, timeout=timeout))
        # FastAPI does not cancel a handler whose client has gone. The body has been read, so the
        # next message can only be the disconnect.
        gone = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([running, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            unfinished = running.cancel()  # stops the native run
    if unfinished:
        raise HTTPException(499, "the client has gone")
    try:
        return [output.tolist() for output in running.result()]
    except lifeguard.DeadlineError as error:
        raise HTTPException(504, str(error)) from error
    except lifeguard.LifeguardError as error:
        raise HTTPException(503, str(error)) from error
    except Exception as error:  # onnxruntime's errors have no base class of their own
        raise HTTPException(422, str(error)) from error


@app.put("/model/{name}", status_code=204)
async def swap(request: Request, name: str) -> None:
    try:
        await request.state.model.swap(name)
    except FileNotFoundError as error:
        raise HTTPException(404, str(error)) from error
    except Exception as error:
        raise HTTPException(500, f"keeping the old model: {error}") from error
