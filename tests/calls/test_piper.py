"""A deadline around piper, unchanged. It makes one run of its voice for each sentence."""

import importlib.util
import textwrap

import pytest

from tests import children

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("piper"), reason="needs piper-tts"),
]

SETUP = """
import sys, threading, time
import lifeguard, lifeguard.ort
import numpy as np, onnxruntime
from piper import PiperVoice, SynthesisConfig
from tests.ort.runs import until_running
from tests.waiting import in_thread

onnxruntime.set_default_logger_severity(4)  # a stopped run is logged as an error
lifeguard.ort.install()
voice = PiperVoice.load(sys.argv[1])
SHORT = "The lifeguard watches the pool. Nobody is left in the water. " * 2
SENTENCE = "This sentence goes on" + ", and on and on" * 12 + ". "

def speak(text):
    exact = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, exact)])
"""


@pytest.fixture(scope="module")
def run():
    from huggingface_hub import hf_hub_download

    model = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, _ = (hf_hub_download("rhasspy/piper-voices", name) for name in (model, model + ".json"))
    return lambda body: children.run_clean(SETUP + textwrap.dedent(body), path, timeout=200)


def test_a_deadline_stops_one_request_in_mid_run_and_the_other_finishes(run):
    lines = run(
        """
        def impatient():
            try:
                with lifeguard.deadline(0.2):
                    for _ in voice.synthesize(SENTENCE * 50):
                        print("a whole sentence")
            except lifeguard.DeadlineError as error:
                print(error)
                print("terminate flag" in str(error.__cause__))

        def patient():
            with lifeguard.deadline(600):
                return speak(SHORT)

        expected = speak(SHORT)
        other = in_thread(patient)
        until_running()
        impatient()
        print(np.array_equal(other.result(), expected), voice.session.handle.leases)
        """
    )
    assert lines == [
        "the run of 'en_US-ljspeech-medium.onnx' passed its deadline",
        "True",
        "True 0",
    ]


def test_a_cancel_between_two_runs_is_not_lost(run):
    lines = run(
        """
        def sentences(cancel):
            count = 0
            try:
                for count, _ in enumerate(voice.synthesize(SHORT), 1):
                    cancel()
            except lifeguard.CallCancelledError:
                pass
            return count

        with lifeguard.deadline(None) as request:
            print(sentences(request.cancel))
        print(sentences(voice.session.cancel))  # the control
        """
    )
    assert lines == ["1", "4"]
