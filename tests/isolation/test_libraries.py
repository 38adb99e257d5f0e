"""Real libraries in a worker: ONNX Runtime, a speech engine that streams, and a document parser."""

import asyncio
import platform

import numpy as np
import pytest

import lifeguard
from tests.children import run
from tests.ort import models

ort = pytest.importorskip("lifeguard.ort")

LEAST = {"a": np.array([-(2**63)]), "b": np.array([-1])}
ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps on this")


def division():
    from onnx import TensorProto, helper

    a, b, y = (models.tensor(name, [1], TensorProto.INT64) for name in "aby")
    return models.build([helper.make_node("Div", ["a", "b"], ["y"])], [a, b], [y])


def session(model):
    def load():
        import onnxruntime

        onnxruntime.set_default_logger_severity(4)  # a stopped run is logged as an error
        return ort.InferenceSession(model)

    return load


def test_a_session_runs_is_awaited_and_is_stopped_without_a_kill():
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

    async def await_runs():
        with pytest.raises(lifeguard.DeadlineError), lifeguard.deadline(0.05):
            await model.arun(None, models.FOREVER)
        return await asyncio.gather(*(model.arun(None, models.steps(n)) for n in (1, 2)))

    with lifeguard.isolate(session(models.slow()), grace=30) as model:
        assert [(each.name, each.type) for each in model.get_inputs()] == [
            ("steps", "tensor(int64)")
        ]
        with pytest.raises(InvalidArgument):
            model.run(["missing"], models.steps(1))
        with pytest.raises(lifeguard.DeadlineError), lifeguard.deadline(0.05):
            model.run(None, models.FOREVER)
        assert asyncio.run(await_runs()) == [[1], [2]]
        [kept] = model.run(None, models.steps(3))
    assert kept == 3


@ON_X86
@pytest.mark.slow
def test_the_division_that_kills_a_process_fails_one_call(tmp_path):
    (path := tmp_path / "div.onnx").write_bytes(division())
    control = """
        import sys, numpy as np, onnxruntime
        feed = {"a": np.array([-(2**63)]), "b": np.array([-1])}
        onnxruntime.InferenceSession(sys.argv[1]).run(None, feed)
    """
    assert run(control, path).returncode == -8
    with lifeguard.isolate(session(path), restart=True) as model:
        with pytest.raises(lifeguard.CrashedError, match=r"SIGFPE in run\(\)"):
            model.run(None, LEAST)
        assert model.run(None, {"a": np.array([6]), "b": np.array([3])}) == [2]


@pytest.mark.slow
def test_piper_streams_its_sentences_and_a_deadline_spares_the_worker():
    piper = pytest.importorskip("piper")
    from huggingface_hub import hf_hub_download

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, _ = (hf_hub_download("rhasspy/piper-voices", each) for each in (name, name + ".json"))

    def load():
        ort.install()
        return piper.PiperVoice.load(path)

    exact = piper.SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    with lifeguard.isolate(load, grace=30) as voice:
        first, second = voice.synthesize("Nobody is left. Nobody is left.", exact)
        assert (
            first.sample_rate == voice.config.sample_rate and first.audio_float_array.size > 10_000
        )
        with pytest.raises(lifeguard.DeadlineError), lifeguard.deadline(0.2):
            list(voice.synthesize(("This goes on" + ", and on" * 20 + ". ") * 50))
        [again] = voice.synthesize("Nobody is left.", exact)
    assert np.allclose(again.audio_float_array, second.audio_float_array, atol=1e-3)


def nested_forms(depth):
    """A PDF of a few kilobytes, in which each form draws the next ten times."""
    import pymupdf

    document = pymupdf.open()
    page, inner = document.new_page(), None
    for _ in range(depth):
        form = document.get_new_xref()
        uses = "" if inner is None else f"/Resources<</XObject<</F {inner} 0 R>>>>"
        document.update_object(form, f"<</Type/XObject/Subtype/Form/BBox[0 0 9 9]{uses}>>")
        document.update_stream(form, b"q Q" if inner is None else b"/F Do " * 10)
        inner = form
    page.insert_text((50, 50), "Hello")
    resources = int(document.xref_get_key(page.xref, "Resources")[1].split()[0])
    document.xref_set_key(resources, "XObject", f"<</F {inner} 0 R>>")
    [contents] = page.get_contents()
    document.update_stream(contents, document.xref_stream(contents) + b" /F Do")
    return document.tobytes()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:builtin type .* has no __module__")
def test_a_pdf_that_mupdf_would_parse_for_days_is_killed():
    pymupdf = pytest.importorskip("pymupdf")

    class Parser:
        def pages(self, data):
            with pymupdf.open(stream=data) as document:
                for page in document:
                    yield page.get_text()

    with lifeguard.isolate(Parser, restart=True, grace=0.1) as parser:
        assert list(parser.pages(nested_forms(2))) == ["Hello\n"]
        with pytest.raises(pymupdf.FileDataError):
            list(parser.pages(b"no PDF"))
        with pytest.raises(lifeguard.DeadlineError), lifeguard.deadline(0.5):
            list(parser.pages(nested_forms(14)))
        assert list(parser.pages(nested_forms(2))) == ["Hello\n"]
        assert lifeguard.usage(parser).restarts == 1
