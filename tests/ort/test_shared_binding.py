"""One IOBinding, and more than one thread."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lifeguard
from tests import children
from tests.ort.models import X
from tests.waiting import LIMIT

UNCOMPUTED = """
    import sys
    from lifeguard.ort import InferenceSession
    import onnxruntime
    from tests.ort import models

    load = InferenceSession if sys.argv[1] == "guarded" else onnxruntime.InferenceSession
    session = load(models.tiny())
    binding = session.io_binding()
    binding.bind_output("y")
    binding.copy_outputs_to_cpu()
"""


@pytest.fixture
def other():
    """Call a function on one other thread."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda *call: pool.submit(*call).result(LIMIT)


def bind(binding, value=X, name="x"):
    binding.bind_cpu_input(name, value)
    binding.bind_output("y")


def test_reading_an_output_that_was_never_computed():
    assert children.run(UNCOMPUTED, "stock").returncode < 0  # the control
    assert "RuntimeError: an output of this binding" in children.run(UNCOMPUTED, "guarded").stderr


def test_a_request_may_be_handed_from_thread_to_thread(tiny, other):
    binding = tiny.io_binding()
    bind(binding)
    other(tiny.run_with_iobinding, binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], 2 * X)


def test_outputs_that_another_thread_has_reset_are_refused(tiny, other):
    binding = tiny.io_binding()
    bind(binding)
    tiny.run_with_iobinding(binding)
    other(bind, binding)
    for read in binding.copy_outputs_to_cpu, binding.get_outputs:
        with pytest.raises(lifeguard.BusyError, match="a binding for each thread"):
            read()


def test_a_thread_never_gets_anothers_result(tiny, other):
    binding = tiny.io_binding()
    bind(binding)
    other(binding.bind_cpu_input, "x", 3 * X)
    with pytest.raises(lifeguard.BusyError):
        tiny.run_with_iobinding(binding)
    other(tiny.run_with_iobinding, binding)
    [theirs] = other(binding.get_outputs)
    binding.bind_cpu_input("x", X)
    tiny.run_with_iobinding(binding)
    with pytest.raises(lifeguard.BusyError):
        other(binding.copy_outputs_to_cpu)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], 2 * X)
    np.testing.assert_array_equal(theirs.numpy(), 6 * X)


def test_a_task_never_gets_anothers_result(tiny):
    binding = tiny.io_binding()

    async def request(x):
        bind(binding, x)
        await asyncio.sleep(0)  # `to_thread` need not let the other request in
        await asyncio.to_thread(tiny.run_with_iobinding, binding)
        return binding.copy_outputs_to_cpu()[0]

    async def main():
        return await asyncio.gather(request(X), request(3 * X), return_exceptions=True)

    first, second = asyncio.run(main())
    assert type(first) is lifeguard.BusyError
    np.testing.assert_array_equal(second, 6 * X)


@pytest.mark.slow
def test_threads_that_race_on_a_poisoned_heap():
    [served] = children.run_clean(
        """
        import numpy as np
        import lifeguard
        from lifeguard.ort import InferenceSession
        from tests.ort import models, runs
        from tests.waiting import in_thread

        session = InferenceSession(models.tiny(), runs.with_threads(1))
        binding = session.io_binding()

        def client(rows):
            served = 0
            for _ in range(1000):
                try:
                    binding.bind_cpu_input("x", np.ones((rows, 4), "f"))
                    binding.bind_output("y")
                    session.run_with_iobinding(binding)
                    assert (binding.copy_outputs_to_cpu()[0] == 2).all()
                    served += 1
                except lifeguard.BusyError:
                    pass
            return served

        print(sum(each.result() for each in [in_thread(client, n) for n in (100, 5000, 20000)]))
        """
    )
    assert int(served) > 0
