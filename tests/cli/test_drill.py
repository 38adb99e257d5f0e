import importlib.util
import os
import re
import runpy
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import psutil
import pytest
from onnx import TensorProto, helper

from lifeguard import ACCELERATED
from lifeguard._cli import main
from lifeguard._cli.drill import feed, progress, report, system
from lifeguard._cli.drill.hazards import HAZARDS
from lifeguard._cli.drill.plan import BUILTIN_MODEL
from lifeguard._cli.drill.subject import agree
from lifeguard._cli.drill.trial import Outcome, judge
from tests import children
from tests.ort import models
from tests.waiting import LIMIT, until

TITLES = {hazard.name: hazard.title for hazard in HAZARDS}
COMMAND = [sys.executable, "-c", "import lifeguard._cli as c; raise SystemExit(c.main())", "drill"]
ARMED = '{"armed": true}'
SEGFAULT = "access violation" if sys.platform == "win32" else "SIGSEGV"


@pytest.fixture
def drill(tmp_path, monkeypatch, capfd):
    """Run the command in an empty folder, and return its status and output."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main(["drill", *map(str, arguments)])
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, text=" ".join(out.split()))

    return run


@pytest.fixture
def in_children(tmp_path_factory, monkeypatch):
    """Have each child run some code as it starts. That code sees the child's role as `role`."""

    def install(code):
        folder = tmp_path_factory.mktemp("site")
        (folder / "sitecustomize.py").write_text(f"import sys\nrole = sys.orig_argv[-2]\n{code}")
        monkeypatch.syspath_prepend(folder)

    return install


def cells(result, hazard):
    [row] = [line for line in result.out.splitlines() if line.startswith(TITLES[hazard])]
    return re.split(r" {3,}", row)[1:]


def one_line(result):
    assert (result.status, result.out) == (2, "")
    [line] = [line for line in result.err.splitlines() if not line.startswith(("trying", "  "))]
    assert line.startswith("lifeguard drill: ")
    return line


def write(model):
    Path("model.onnx").write_bytes(model)
    return "model.onnx"


def test_the_built_in_model_with_only_the_ort_extra(drill, in_children, tmp_path):
    in_children("sys.modules.update(dict.fromkeys(['onnx', 'tensorflow', 'google.protobuf']))")
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (limits[1], limits[1]))
    try:
        result = drill("--trials", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_CORE, limits)
    assert result.status == 0, result.out + result.err
    for hazard in "close", "exit", "fork", "unload", "stuck":
        assert cells(result, hazard)[1] == "1 of 1 clean"
    # The other controls are races, which one trial need not lose.
    if not system.lacks("crash"):
        assert cells(result, "crash") == ["1 of 1 crashed", "1 of 1 clean"]
    assert cells(result, "status") == ["skipped", "skipped"]
    assert "needs TensorFlow" in result.out
    assert re.search(r"Cancel latency: median [\d.]+ m?s, worst", result.out)
    assert re.search(r"PASSED in \d+ s: ([56]) of \1 trials clean with lifeguard", result.out)
    assert max(map(len, result.out.splitlines())) <= 80
    assert result.err.startswith("trying the model\n") and "[3/7] fork, then exit\n" in result.err
    assert list(tmp_path.iterdir()) == []  # no core file


@pytest.mark.slow
def test_the_whole_drill_shows_each_hazard(drill):
    result = drill()
    assert result.status == 0, result.out + result.err
    for hazard in TITLES:
        has_its_library = hazard != "status" or importlib.util.find_spec("tensorflow")
        if has_its_library and not system.lacks(hazard):
            unguarded, guarded = cells(result, hazard)
            assert "clean" not in unguarded and "not run" not in unguarded, result.out
            assert guarded == "5 of 5 clean"


@pytest.mark.slow
def test_minilm_passes(drill):
    result = drill(models.minilm(), "--dim", "sequence_length=256", "--trials", 3)
    assert result.status == 0, result.out + result.err
    assert "input_ids int64[1, 256]" in result.out
    assert ("C gate" in result.out) == ACCELERATED
    assert "crashed" in cells(result, "close")[0]
    for hazard in "close", "exit", "fork", "unload":
        assert cells(result, hazard)[1] == "3 of 3 clean"
    assert "Cancel latency: median" in result.out


@pytest.mark.slow
def test_control_a_broken_guard_fails_the_drill(drill, in_children):
    in_children("import atexit, lifeguard._core.exit as e; atexit.unregister(e.run_exit)")
    result = drill("--only", "exit", "--trials", 3)
    assert result.status == 1
    assert "crashed" in cells(result, "exit")[1]
    assert "WITH LIFEGUARD: SIG" in result.text and "FAILED" in result.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hazard", "hook"),
    [("exit", "atexit.register(hang)"), ("fork", "os.register_at_fork(after_in_child=hang)")],
)
def test_a_hang_is_counted_and_ended(drill, in_children, hazard, hook):
    in_children(
        "import atexit, os, time\n"
        "def hang(): time.sleep(100)\n"
        f"if role.endswith('.guarded'): {hook}"
    )
    result = drill(write(models.tiny()), "--only", hazard, "--trials", 1)
    assert (result.status, cells(result, hazard)[1]) == (1, "1 of 1 hung")


@pytest.mark.slow
def test_the_command_ends_a_hang_where_there_is_no_alarm(drill, in_children):
    in_children(
        "import atexit, signal, time\n"
        "signal.alarm = lambda seconds: None\n"
        "if role == 'exit.guarded': atexit.register(time.sleep, 100)"
    )
    result = drill(write(models.tiny()), "--only", "exit", "--trials", 1)
    assert (result.status, cells(result, "exit")[1]) == (1, "1 of 1 hung")


def test_a_hazard_that_the_platform_lacks_is_left_out_and_named(drill, monkeypatch):
    monkeypatch.setattr(system, "lacks", lambda hazard: f"there is no {hazard} here")
    result = drill(write(models.tiny()), "--only", "fork")
    assert (result.status, cells(result, "fork")) == (0, ["skipped", "skipped"])
    assert "Skipped: there is no fork here." in result.out


@pytest.mark.slow
def test_a_wrong_answer_fails_the_drill(drill, in_children):
    in_children(
        "if role == 'fork.guarded':\n"
        "    from lifeguard.ort import InferenceSession\n"
        "    InferenceSession.run = lambda self, names, feed: [feed['x']]"
    )
    result = drill(write(models.tiny()), "--only", "fork", "--trials", 1)
    assert (result.status, cells(result, "fork")[1]) == (1, "1 of 1 corrupted")


@pytest.mark.slow
def test_a_model_with_strings_maps_and_random_outputs(drill):
    scores = helper.make_map_type_proto(
        TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    model = models.build(
        [
            helper.make_node("RandomUniformLike", ["x"], ["noise"]),
            helper.make_node(
                "ZipMap", ["noise"], ["scores"], domain="ai.onnx.ml", classlabels_int64s=[0, 1]
            ),
            helper.make_node("Identity", ["word"], ["echo"]),
        ],
        [models.tensor("x", [None, 2]), models.tensor("word", [1], TensorProto.STRING)],
        [
            helper.make_value_info("scores", helper.make_sequence_type_proto(scores)),
            models.tensor("echo", [1], TensorProto.STRING),
        ],
    )
    result = drill(write(model), "--dim", "x:0=3", "--only", "close", "--trials", 1)
    assert result.status == 0, result.out + result.err
    assert "x float32[3, 2]" in result.out and "so not compared" in result.out
    assert "not run" not in result.out


@pytest.mark.slow
def test_inputs_from_a_file(drill):
    np.savez("feed.npz", **models.steps(500))
    result = drill(write(models.slow()), "--inputs", "feed.npz", "--only", "exit", "--trials", 1)
    assert result.status == 0, result.out + result.err
    assert "steps int64[]" in result.out and "Cancel latency: median" in result.out


@pytest.mark.slow
def test_the_provider_and_its_options_reach_every_session(drill, in_children):
    in_children(
        "import onnxruntime.capi.onnxruntime_inference_collection as stock\n"
        "check = stock.check_and_normalize_provider_args\n"
        "def note(providers, *others):\n"
        "    with open('seen', 'a') as seen: print(role, providers, file=seen)\n"
        "    return check(providers, *others)\n"
        "stock.check_and_normalize_provider_args = note"
    )
    choice = "--provider", "CPUExecutionProvider", "--provider-option", "key=a=b"
    result = drill(write(models.tiny()), *choice, "--only", "exit", "--trials", 1)
    assert result.status == 0, result.out + result.err
    assert set(Path("seen").read_text().splitlines()) == {
        f"{role} [('CPUExecutionProvider', {{'key': 'a=b'}})]"
        for role in ("baseline.measure", "exit.unguarded", "exit.guarded", "cancel.measure")
    }


@pytest.mark.slow
def test_a_provider_that_falls_back_to_the_cpu_is_refused(drill, in_children):
    in_children(
        "import onnxruntime\n"
        "onnxruntime.get_available_providers = lambda: ['CUDAExecutionProvider']"
    )
    assert "CUDAExecutionProvider did not start" in one_line(
        drill("--provider", "CUDAExecutionProvider")
    )


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_ctrl_c_leaves_nothing_behind(tmp_path):
    ours, theirs = os.openpty()
    environment = {**os.environ, "TERM": "xterm", "TMPDIR": str(tmp_path)}
    with (
        open(ours, "rb", buffering=0) as terminal,
        subprocess.Popen(COMMAND, stdout=theirs, stderr=theirs, env=environment) as process,
    ):
        os.close(theirs)
        try:
            screen = b""
            while b"[####................] 1/5" not in screen:
                screen += terminal.read(4096)
            trials = []
            until(lambda: trials.extend(psutil.Process(process.pid).children()) or trials)
            process.send_signal(signal.SIGINT)
            assert process.wait(LIMIT) == 130
        finally:
            process.kill()
        with suppress(OSError):  # how a terminal reports the end
            while text := terminal.read(4096):
                screen += text
    assert screen.endswith(b"\r\x1b[Klifeguard drill: interrupted\r\n")
    assert not psutil.wait_procs(trials, LIMIT)[1]
    assert list(tmp_path.glob("lifeguard-*")) == []


def test_a_missing_model(drill):
    assert one_line(drill("gone.onnx")).endswith("cannot load gone.onnx: no such file")
    assert one_line(drill(".")).endswith("not a file")


def test_a_corrupt_model(drill):
    line = one_line(drill(write(b"not a model")))
    assert "cannot load model.onnx" in line and "INVALID_PROTOBUF" in line


def test_a_git_lfs_pointer(drill):
    assert "is a Git LFS pointer" in one_line(drill(write(models.LFS_POINTER)))


@pytest.mark.parametrize(
    ("name", "record", "warns"),
    [
        ("onnxruntime_gpu", "onnxruntime/__init__.py,,", True),
        ("onnxruntime-openvino", "", True),
        ("onnxruntime-brandnew", "onnxruntime/__init__.py,,", True),
        ("onnxruntime-extensions", "", False),
    ],
)
def test_builds_installed_over_each_other(drill, tmp_path, monkeypatch, name, record, warns):
    for path, text in {
        "other-1.0.dist-info/METADATA": f"Name: {name}\nVersion: 1.0\n",
        "other-1.0.dist-info/RECORD": record,
        "onnxruntime/__init__.py": "",
    }.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    cure = f"pip uninstall -y onnxruntime {name.replace('_', '-')} && "
    assert (cure in drill("gone.onnx").err) == warns


def reshaping(size):
    """A model that runs only if its symbolic axis has this size."""
    shape = helper.make_tensor("shape", TensorProto.INT64, [1], [size])
    return models.build(
        [helper.make_node("Reshape", ["x", "shape"], ["y"])],
        [models.tensor("x", [1, "my samples"])],
        [models.tensor("y", [size])],
        [shape],
    )


def test_sizes_that_cannot_be_guessed_get_their_flags(drill):
    line = one_line(drill(write(reshaping(576))))
    assert "--dim 'my samples=64'" in line and "--inputs FILE.npz, which holds x" in line


@pytest.mark.slow
def test_other_usual_sizes_are_tried(drill):
    result = drill(write(reshaping(512)), "--only", "fork", "--trials", 1)
    assert result.status == 0 and "x float32[1, 512]" in result.out


def looping(steps_for_each):
    """It takes this many steps of `models.slow` for each item of its input beyond four."""
    model = onnx.load_from_string(models.slow())
    model.graph.input[0].CopyFrom(models.tensor("x", [1, "n"]))
    model.graph.initializer.append(
        helper.make_tensor("each", TensorProto.INT64, [], [steps_for_each])
    )
    model.graph.initializer.append(helper.make_tensor("least", TensorProto.INT64, [], [4]))
    nodes = [
        helper.make_node("Size", ["x"], ["size"]),
        helper.make_node("Sub", ["size", "least"], ["more"]),
        helper.make_node("Mul", ["more", "each"], ["steps"]),
        *model.graph.node,
    ]
    graph = model.graph
    return models.build(nodes, graph.input, graph.output, graph.initializer)


SHORT_LIMITS = (
    "if role == 'baseline.measure':\n"
    "    from lifeguard._cli.drill.scenarios import baseline\n"
    "    baseline._BRIEF, baseline._LONGEST = 0.1, 2"
)


@pytest.mark.slow
def test_inputs_that_take_too_long_are_made_smaller(drill, in_children):
    in_children(SHORT_LIMITS)
    result = drill(write(looping(10**9)), "--only", "fork", "--trials", 1)
    assert result.status == 0 and "x float32[1, 4]" in result.out, result.out + result.err


@pytest.mark.slow
def test_inputs_that_never_finish_show_progress_and_name_the_flag(drill, in_children, monkeypatch):
    in_children(SHORT_LIMITS)
    monkeypatch.setattr(progress, "_LONGEST_SILENCE", 0)
    result = drill(write(looping(10**9)), "--dim", "n=5")
    assert "  running on x float32[1, 5]: " in result.err
    assert "did not finish in 2 s" in one_line(result) and "--inputs FILE.npz" in one_line(result)


@pytest.mark.slow
def test_cancel_latency_is_measured_even_if_the_baseline_was_timed_on_a_busy_machine(
    drill, in_children
):
    in_children(
        "if role == 'baseline.measure':\n"
        "    import time; clock = time.perf_counter; time.perf_counter = lambda: 100 * clock()"
    )
    result = drill("--only", "stuck", "--trials", 1)
    assert "Cancel latency: median" in result.out
    assert cells(result, "stuck") == ["1 of 1 hung", "1 of 1 clean"]


def test_a_missing_extra():
    command = [sys.executable, "-S", *COMMAND[1:]]
    result = subprocess.run(command, cwd=children.ROOT, capture_output=True, text=True)
    line = one_line(SimpleNamespace(status=result.returncode, out=result.stdout, err=result.stderr))
    assert "onnxruntime is not installed" in line and '".[ort]"' in line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--provider", "Nothing"], "has no Nothing (it has "),
        (["--dim", "m=2"], "no symbolic dimension 'm' (it has n)"),
        (["--inputs", "model.onnx"], "cannot read model.onnx as a .npz file"),
        (["--inputs", "wrong.npz"], "does not run on x float64[2]: "),
    ],
)
def test_what_the_model_cannot_do(drill, arguments, message):
    np.savez("wrong.npz", x=np.zeros(2))
    assert message in one_line(drill(write(models.tiny()), *arguments))


@pytest.mark.parametrize(
    "arguments",
    [
        "--dim n",
        "--dim n=0",
        "--dim =1",
        "--dim n=1 --inputs feed.npz",
        "--trials -1",
        "--only nothing",
        "--provider-option key",
    ],
)
def test_bad_arguments(drill, arguments):
    with pytest.raises(SystemExit, match="2"):
        drill(*arguments.split())


def test_the_command_itself_loads_no_native_library():
    code = """
    import sys, lifeguard._cli.drill.command
    print(sorted({"numpy", "onnxruntime"} & sys.modules.keys()))
    """
    assert children.run_clean(code) == ["[]"]


@pytest.mark.parametrize("name", ["builtin", "crash", "stuck"])
def test_a_shipped_model_is_what_its_script_makes(name):
    made = runpy.run_path(children.ROOT / "scripts" / "make_drill_model.py")[name]()
    assert onnx.load_from_string(made) == onnx.load(Path(BUILTIN_MODEL).with_stem(name))


def argument(name, element, shape):
    return SimpleNamespace(name=name, type=f"tensor({element})", shape=shape)


def test_inputs_follow_the_signature():
    inputs = [
        argument("ids", "int64", ["batch", "tokens"]),
        argument("image", "float", ["batch", 3, None, None]),
        argument("mask", "bool", ["tokens"]),
        argument("word", "string", []),
    ]
    arrays, sizes = feed.make_up(inputs, {"image:3": 5})
    assert sizes == {"batch": 1, "tokens": 64, "image:2": 64, "image:3": 5}
    assert [(each.dtype.name, each.shape) for each in arrays.values()] == [
        ("int64", (1, 64)),
        ("float32", (1, 3, 64, 5)),
        ("bool", (64,)),
        ("object", ()),
    ]
    with pytest.raises(ValueError, match=r"'x' is a tensor\(bfloat16\)"):
        feed.make_up([argument("x", "bfloat16", [1])], {})


def test_names_decide_sizes_and_any_axis_can_be_set_alone():
    inputs = [
        argument("x", "float", [None, "num_channels", "?", "?"]),
        argument("past", "float", [2, "batch_size", "past_length", "n"]),
        argument("mask", "int64", ["batch_size", "past_length + 1", "n"]),
        argument("sr", "int64", []),
        argument("gain", "float", []),
    ]
    arrays, _ = feed.make_up(inputs, {"?": 48, "x:3": 192, "mask:2": 7})
    shapes = [(1, 3, 48, 192), (2, 1, 0, 64), (1, 64, 7), (), ()]
    assert [each.shape for each in arrays.values()] == shapes
    assert arrays["sr"] == 16000


def test_outputs_are_compared_within_a_tolerance():
    outputs = [np.array([1, np.nan]), [{"a": 0.5}], np.array(["text"], object)]
    assert agree(outputs, [np.array([1.0001, np.nan]), *outputs[1:]])
    assert not agree(outputs, [np.array([1.1, np.nan]), *outputs[1:]])
    assert not agree(outputs, [outputs[0], [{"a": 0.6}], outputs[2]])
    assert not agree(outputs, outputs[:2])
    assert not agree(np.ones(2), np.ones(1))


@pytest.mark.parametrize(
    ("status", "reports", "stderr", "verdict", "detail"),
    [
        (0, ARMED, "a provider's notice", "clean", ""),
        (children.SEGFAULT, ARMED, "", "crashed", SEGFAULT),
        (system.HUNG, ARMED, "", "hung", "no end within the time limit"),
        (0, f'{ARMED}\n{{"forked_status": {children.SEGFAULT}}}', "", "crashed", SEGFAULT),
        (3, ARMED, "", "failed", "exit status 3"),
        (0, ARMED, "lifeguard: still busy", "failed", "lifeguard: still busy"),
        (0, ARMED, "Traceback (most recent call last):\nError: x", "failed", "Error: x"),
        (children.SEGFAULT, "", "", "not run", f"{SEGFAULT} in set-up"),
        (1, '{"verdict": "failed", "detail": "no model"}', "", "not run", "no model"),
    ],
)
def test_how_a_child_ended(status, reports, stderr, verdict, detail):
    assert judge(status, reports, stderr)[:2] == (verdict, detail)


def findings(unguarded, guarded, cancel="clean", latencies=(), stopped=0):
    sides = ([Outcome(each, f"why {each}", {}) for each in side] for side in (unguarded, guarded))
    measured = Outcome(cancel, "why", {"latencies": latencies, "stopped": stopped})
    results = report.Results([report.Row(HAZARDS[0], *sides)], measured)
    return results.passed, " ".join(report.findings(results, 1).split())


def test_the_report_claims_no_more_than_was_seen():
    passed, text = findings(["clean", "crashed", "hung", "crashed"], ["clean"] * 4)
    assert passed and "2 of 4 crashed, 1 hung 4 of 4 clean" in text
    assert "latency: not measured" in text

    passed, text = findings(["clean"], ["clean"], latencies=[0.001, 0.002, 2], stopped=2)
    assert passed and "no benefit is shown" in text
    assert "median 2 ms, worst 2.0 s, over 3 runs. 1 of them ran to the end" in text

    passed, text = findings(["not run"], ["clean"])
    assert passed and "1 of 1 not run" in text and "0 of 0 without" in text

    assert "PASSED" not in findings(["skipped"], ["skipped"])[1]
    assert not findings(["crashed"], ["not run"])[0]
    assert not findings(["crashed"], ["clean"], cancel="hung")[0]
