"""One thread closes the session while another runs it. Then a new session has to work."""

from lifeguard import CallCancelledError, ClosedError
from lifeguard.ort import InferenceSession

from ..bare import BareRuntime, BareSession
from ..stage import Stage
from ..subject import Sample, load


def unguarded(stage: Stage) -> None:
    feed = Sample.restore(stage.plan).feed
    runtime = BareRuntime(threads=0)
    session = BareSession(runtime, stage.plan.model)
    session.run(feed)
    traffic = stage.mid_run(lambda: session.run(feed))
    traffic.stop.set()  # the usual "closed" flag, which does nothing for a run that has begun
    session.release()
    traffic.join()
    if traffic.error is not None:
        raise traffic.error
    BareSession(runtime, stage.plan.model).run(feed)


def guarded(stage: Stage) -> None:
    sample = Sample.restore(stage.plan)
    session = load(InferenceSession, stage.plan)
    traffic = stage.mid_run(lambda: session.run(None, sample.feed))
    session.close()
    if not session.handle.destroyed:
        stage.end("leaked", "close() returned without freeing the session")
    traffic.join()
    if not isinstance(traffic.error, CallCancelledError | ClosedError):
        stage.end("failed", f"the run ended with {traffic.error!r}")
    sample.check(stage, load(InferenceSession, stage.plan))
