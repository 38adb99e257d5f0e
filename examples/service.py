"""ONNX models behind HTTP, with a memory budget, deadlines, reloads and a clean stop.

    MODEL_DIR=models uvicorn examples.service:app

MODEL_DIR holds .onnx files. Each is loaded when it is asked for, within MODEL_BUDGET_MB. If a text
file `current` there names one, that is also kept loaded, for /run. With MODEL_ISOLATE_MB, each
model runs in a process of its own, which may use that much beyond the model. See docs/serving.md.
"""

import asyncio
import json
import logging
import os
import signal
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

import lifeguard
from lifeguard.ort import InferenceSession, model_size

FOLDER = Path(os.environ["MODEL_DIR"])
CURRENT = FOLDER / "current"
BUDGET = float(os.environ.get("MODEL_BUDGET_MB", 2048)) * 2**20
IDLE = float(os.environ.get("MODEL_IDLE_SECONDS", 600))
ISOLATE = float(os.environ.get("MODEL_ISOLATE_MB", 0)) * 2**20

Feed = dict[str, list[Any]]
Timeout = Annotated[float, Query(gt=0, le=20)]

log = logging.getLogger("uvicorn.error")


def model_paths() -> dict[str, Path]:
    """A name from a client only ever selects from this. It is never made into a path."""
    return {path.name: path for path in sorted(FOLDER.glob("*.onnx"))}


def find(name: str) -> Path:
    if (path := model_paths().get(name)) is None:
        raise FileNotFoundError(f"there is no model {name!r}")
    return path


def known_model(name: str) -> Path:
    try:
        return find(name)
    except FileNotFoundError as error:
        raise HTTPException(404, str(error)) from error


def isolated_size(path: Path) -> float:
    """It is the worker's limit too, so the budget holds at the peak, and not only at rest."""
    return model_size(path) + ISOLATE


def load_isolated(path: Path) -> Any:
    class Model(InferenceSession):  # defined here, so that the worker need not import this module
        def run_each(self, feeds: list[Feed]) -> Iterator[list[Any]]:
            for feed in feeds:
                yield self.run(None, feed)

    limit = isolated_size(path)
    return lifeguard.isolate(lambda: Model(path), restart=True, memory_limit=limit, name=path.name)


def open_cache() -> lifeguard.Cache[Path, InferenceSession]:
    if ISOLATE:
        return lifeguard.Cache(
            load_isolated,
            budget=BUDGET,
            size=isolated_size,
            measure=lambda model: lifeguard.usage(model).memory,
            idle=IDLE,
            name="models",
        )
    return lifeguard.Cache(
        InferenceSession, budget=BUDGET, size=model_size, idle=IDLE, name="models"
    )


async def load(name: str) -> InferenceSession:
    if ISOLATE:
        return await asyncio.to_thread(load_isolated, find(name))
    return await InferenceSession.aload(find(name))


class CurrentModel:
    """The model of /run. A request reaches only one worker, so CURRENT tells the others."""

    def __init__(self) -> None:
        self.slot: lifeguard.Slot[InferenceSession] | None = None
        self.former: InferenceSession | None = None
        self.wanted: str | None = None
        self.changing = asyncio.Lock()

    def serve(self, session: InferenceSession) -> None:
        if self.slot is None:
            self.slot = lifeguard.Slot(session)
        else:
            self.former = self.slot.swap(session)  # runs in flight finish on the old version

    async def swap(self, name: str) -> None:
        async with self.changing:
            session = await load(name)  # if this fails, the old version goes on serving
            draft = FOLDER / f".current.{os.getpid()}"
            draft.write_text(name, "utf-8")
            draft.replace(CURRENT)
            self.serve(session)
            self.wanted = name

    async def catch_up(self) -> None:
        async with self.changing:
            if CURRENT.exists() and (name := CURRENT.read_text("utf-8-sig").strip()) != self.wanted:
                self.wanted = name  # first, so that a bad model is tried only once
                self.serve(await load(name))

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            try:
                await self.catch_up()
            except Exception as error:
                log.error("keeping the old model: %s", error)


def hear_of_sigterm() -> asyncio.Event:
    """uvicorn waits for open requests before it ends the lifespan, so a stream has to be told."""
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()
    servers = signal.getsignal(signal.SIGTERM)

    def on_sigterm(*details: Any) -> None:
        loop.call_soon_threadsafe(stopping.set)
        servers(*details)

    if callable(servers):
        with suppress(ValueError):  # a test client runs the lifespan on another thread
            signal.signal(signal.SIGTERM, on_sigterm)
    return stopping


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    if not FOLDER.is_dir():
        raise NotADirectoryError(f"MODEL_DIR is {str(FOLDER)!r}, which is not a folder")
    current = CurrentModel()
    await current.catch_up()
    cache = open_cache()
    following = asyncio.create_task(current.follow())
    try:
        yield {"cache": cache, "model": current, "stopping": hear_of_sigterm()}
    finally:
        following.cancel()
        # Here, and not left to the exit, so that it is logged and also happens outside Linux.
        with suppress(lifeguard.BusyError):  # the report will name what is still busy
            await cache.aclose(timeout=2)
            if current.former is not None:  # it may still be being destroyed
                await current.former.aclose(timeout=2)
        report = await lifeguard.ashutdown()
        log.info("after the cache: destroyed %s, abandoned %s", report.destroyed, report.abandoned)


app = FastAPI(lifespan=lifespan)


async def answer(request: Request, work: Coroutine[Any, Any, list[Any]]) -> list[Any]:
    """The outputs of `work`, which is stopped if the client goes."""
    working = asyncio.create_task(work)
    # FastAPI does not cancel a handler whose client has gone. The body has been read, so the
    # next message can only be the disconnect.
    gone = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        gone.cancel()
        unfinished = working.cancel()  # ends a wait for the cache, or stops the native run
    if unfinished:
        raise HTTPException(499, "the client has gone")
    try:
        return working.result()
    except HTTPException:
        raise
    except Exception as error:
        raise as_http(error, 500, "the model cannot be loaded: ") from error


def as_http(error: Exception, status: int, prefix: str = "") -> HTTPException:
    """`status` and `prefix` are for an error that is not lifeguard's."""
    if isinstance(error, lifeguard.CrashedError):
        log.error("%s", error)  # it has the worker's stack, which is not for clients
        return HTTPException(500, "the model's process has crashed or run out of memory")
    if isinstance(error, TimeoutError) and not isinstance(error, lifeguard.BusyError):
        return HTTPException(504, str(error) or "the request passed its deadline")
    if isinstance(error, lifeguard.LifeguardError):
        return HTTPException(503, str(error))
    return HTTPException(status, f"{prefix}{error}")


async def infer(session: Any, feed: Feed) -> list[Any]:
    try:
        return [output.tolist() for output in await session.arun(None, feed)]
    except lifeguard.LifeguardError:
        raise
    except Exception as error:  # onnxruntime's errors have no base class of their own
        raise HTTPException(422, str(error)) from error


@app.get("/models")
def list_models() -> list[str]:
    return list(model_paths())


@app.post("/models/{name}/run")
async def run_model(
    request: Request, path: Annotated[Path, Depends(known_model)], feed: Feed, timeout: Timeout = 5
) -> list[Any]:
    async def work() -> list[Any]:
        with lifeguard.deadline(timeout):  # for the wait for room, the load and the run together
            async with request.state.cache.alease(path) as session:
                return await infer(session, feed)

    return await answer(request, work())


class Lines(Response):
    """A line of JSON for each feed, as the model's generator gives it.

    A StreamingResponse could not be stopped while it waits for a client that has stopped reading.
    """

    def __init__(self, request: Request, path: Path, feeds: list[Feed], timeout: float) -> None:
        super().__init__()
        self.state, self.path, self.feeds, self.timeout = request.state, path, feeds, timeout
        self.is_loaded = self.has_begun = False

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        sending = asyncio.create_task(self.send_all(send))
        tasks = [sending, *map(asyncio.ensure_future, [receive(), self.state.stopping.wait()])]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            stopped = lifeguard.CallCancelledError("the server is stopping")
            error = sending.exception() if sending.done() else stopped
        finally:
            for task in tasks:
                task.cancel()
        failure = error and as_http(error, 422 if self.is_loaded else 500)
        if failure and not self.has_begun:
            await JSONResponse({"detail": failure.detail}, failure.status_code)(
                scope, receive, send
            )
            return
        last = line({"status": failure.status_code, "detail": failure.detail}) if failure else b""
        with suppress(TimeoutError):  # the server then drops the connection
            async with asyncio.timeout(1):
                await send({"type": "http.response.body", "body": last})

    async def send_all(self, send: Any) -> None:
        async with asyncio.timeout(self.timeout), self.state.cache.alease(self.path) as model:
            self.is_loaded = True
            async with aclosing(model.run_each(self.feeds)) as stream:
                async for outputs in stream:
                    if not self.has_begun:
                        self.has_begun = True
                        headers = [(b"content-type", b"application/jsonl")]
                        await send(
                            {"type": "http.response.start", "status": 200, "headers": headers}
                        )
                    body = line([output.tolist() for output in outputs])
                    await send({"type": "http.response.body", "body": body, "more_body": True})


def line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


@app.post("/models/{name}/stream")
async def stream_model(
    request: Request,
    path: Annotated[Path, Depends(known_model)],
    feeds: Annotated[list[Feed], Body(min_length=1)],
    timeout: Timeout = 5,
) -> Response:
    if not ISOLATE:
        raise HTTPException(501, "streams come from isolated models; set MODEL_ISOLATE_MB")
    return Lines(request, path, feeds, timeout)


@app.post("/models/{name}/reload", status_code=204)
async def reload(request: Request, path: Annotated[Path, Depends(known_model)]) -> None:
    try:
        with lifeguard.deadline(20):
            await request.state.cache.areload(path)
    except lifeguard.DeadlineError as error:
        raise HTTPException(504, str(error)) from error
    except Exception as error:
        raise HTTPException(500, f"keeping the old model: {error}") from error


@app.post("/run")
async def run_current(request: Request, feed: Feed, timeout: Timeout = 5) -> list[Any]:
    if (slot := request.state.model.slot) is None:
        raise HTTPException(404, "there is no current model; choose one with PUT /model/NAME")

    async def work() -> list[Any]:
        with lifeguard.deadline(timeout), slot.lease() as session:
            return await infer(session, feed)

    return await answer(request, work())


@app.put("/model/{name}", status_code=204)
async def swap(request: Request, name: str) -> None:
    try:
        await request.state.model.swap(name)
    except FileNotFoundError as error:
        raise HTTPException(404, str(error)) from error
    except Exception as error:
        raise HTTPException(500, f"keeping the old model: {error}") from error


class CacheMetrics:
    def __init__(self, cache: lifeguard.Cache[Path, InferenceSession]) -> None:
        self.cache = cache

    def collect(self) -> Iterator[Metric]:
        stats = self.cache.stats()
        yield GaugeMetricFamily("models_budget_bytes", "The budget", stats.budget)
        yield GaugeMetricFamily("models_used_bytes", "The part of it in use", stats.used)
        yield GaugeMetricFamily("models_waiting", "Requests waiting for a model", stats.waiting)
        for name in "hits", "misses", "loads", "evictions":
            yield CounterMetricFamily(f"models_{name}", f"Cache {name}", getattr(stats, name))

        versions = defaultdict(list)  # several of a model may be closing at once
        for entry in stats.entries:
            versions[entry.key.name, entry.state].append(entry)
        labels = ["model", "state"]
        size = GaugeMetricFamily("model_bytes", "Each model's size", labels=labels)
        leases = GaugeMetricFamily("model_leases", "Its requests in flight", labels=labels)
        busy = GaugeMetricFamily("model_busy_seconds", "Its oldest holder's time", labels=labels)
        for values, entries in versions.items():
            size.add_metric(values, sum(entry.size for entry in entries))
            leases.add_metric(values, sum(entry.leases for entry in entries))
            ages = [holder.age for entry in entries for holder in entry.holders]
            busy.add_metric(values, max(ages, default=0))

        failures = GaugeMetricFamily("model_load_failures", "Failures in a row", labels=["model"])
        for failure in stats.failures:
            failures.add_metric([failure.key.name], failure.count)
        yield from (size, leases, busy, failures)


@app.get("/metrics")
async def metrics(request: Request) -> Response:
    registry = CollectorRegistry()
    registry.register(CacheMetrics(request.state.cache))
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
