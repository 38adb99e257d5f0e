"""How long a run goes on after cancel(), sampled at points across the run."""

import time
from concurrent.futures import ThreadPoolExecutor

from lifeguard import CallCancelledError
from lifeguard.ort import InferenceSession

from ..stage import Stage
from ..subject import Sample, load

_MOST_SAMPLES = 20
_FEWEST_SAMPLES = 3
_MOST_MISSES = 40  # runs that had ended before their cancel
_SECONDS = 3  # of runs, which sets the number of samples
_SHORTEST_RUN = 0.001  # below this, a sleep cannot aim at a point in the run


def measure(stage: Stage) -> None:
    plan = stage.plan
    sample = Sample.restore(plan)
    session = load(InferenceSession, plan)
    session.run(None, sample.feed)  # the first run is slower than the rest
    stage.arm()

    def run() -> tuple[float, bool]:
        try:
            session.run(None, sample.feed)
        except CallCancelledError:
            return time.perf_counter(), True
        return time.perf_counter(), False

    count = 0
    if plan.run_seconds >= _SHORTEST_RUN:
        count = max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, int(_SECONDS / plan.run_seconds)))
    latencies: list[float] = []
    stopped, misses, length = 0, 0, plan.run_seconds
    with ThreadPoolExecutor(1) as thread:
        while len(latencies) < count and misses < _MOST_MISSES:
            stage.allow(plan.patience)
            running = thread.submit(run)
            while not (session.handle.leases or running.done()):
                time.sleep(0)
            time.sleep(length * (len(latencies) + 0.5) / count)
            cancelled_at = time.perf_counter()
            session.cancel()
            ended_at, was_stopped = running.result()
            # A run that ignored the cancel counts too: leaving it out would flatter the figure.
            if ended_at > cancelled_at:
                latencies.append(ended_at - cancelled_at)
                stopped += was_stopped
            else:  # the baseline was timed while the machine was busier, or this thread woke late
                misses, length = misses + 1, 0.7 * length
    sample.check(stage, session)
    stage.report(latencies=latencies, stopped=stopped)
