import platform
import signal

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from lifeguard import Cache
from lifeguard.ort import InferenceSession, model_size
from lifeguard.ort._model import protobuf
from tests import children
from tests.ort import models

WEIGHTS = 40 * 100_000


@pytest.mark.parametrize("options", [{}, {"all_tensors_to_one_file": False}], ids=["one", "many"])
def test_external_data_counts_as_embedded_data_does(tmp_path, options):
    model = models.layers(40)
    path = models.save_external(model, tmp_path / "model.onnx", **options)
    assert path.stat().st_size < WEIGHTS / 100
    assert model_size(path) == pytest.approx(model_size(model), rel=0.01)
    assert WEIGHTS < model_size(str(path)) < 2.5 * WEIGHTS


def test_tensors_in_subgraphs_and_attributes_count(tmp_path):
    def branch(name):
        value = numpy_helper.from_array(np.ones(WEIGHTS // 8, "f"))
        node = helper.make_node("Constant", [], [name], value=value)
        return helper.make_graph([node], name, [], [models.tensor(name, None)])

    model = models.build(
        [helper.make_node("If", ["x"], ["y"], then_branch=branch("a"), else_branch=branch("b"))],
        [models.tensor("x", [], TensorProto.BOOL)],
        [models.tensor("y", None)],
    )
    path = models.save_external(model, tmp_path / "model.onnx", convert_attribute=True)
    assert path.stat().st_size < 1000
    assert model_size(path) == pytest.approx(model_size(model), rel=0.01)


def test_only_the_models_own_part_of_a_shared_file_counts(tmp_path):
    path = models.save_external(models.layers(), tmp_path / "model.onnx")
    before = model_size(path)
    with open(tmp_path / "weights.bin", "ab") as file:
        file.write(bytes(WEIGHTS))
    assert model_size(path) == before


def test_data_that_the_options_will_supply_counts_though_it_has_no_file(tmp_path):
    path = models.save_external(models.layers(), tmp_path / "model.onnx")
    before = model_size(path)
    (tmp_path / "weights.bin").unlink()
    assert model_size(path) == before


def test_the_empty_file_of_an_empty_tensor_is_no_damage(tmp_path):
    path = models.save_external(models.layers(size=0), tmp_path / "model.onnx", size_threshold=0)
    assert (tmp_path / "weights.bin").stat().st_size == 0
    assert model_size(path) == pytest.approx(1 << 20, rel=0.01)


def test_bad_input(tmp_path):
    path = models.save_external(models.layers(), tmp_path / "model.onnx")
    (tmp_path / "weights.bin").write_bytes(b"")
    with pytest.raises(ValueError, match=r"weights\.bin.* is empty"):
        model_size(path)
    with pytest.raises(FileNotFoundError, match=r"gone\.onnx"):
        model_size(tmp_path / "gone.onnx")
    with pytest.raises(ValueError, match="LFS"):
        model_size(models.LFS_POINTER)
    with pytest.raises(TypeError):
        model_size(3)


def many_nodes():
    nodes = [helper.make_node("Sin", [f"v{i}"], [f"v{i + 1}"]) for i in range(1500)]
    return models.build(nodes, [models.tensor("v0", [4])], [models.tensor("v1500", [4])])


def vocabulary(words=40_000):
    node = helper.make_node(
        "LabelEncoder",
        ["x"],
        ["y"],
        domain="ai.onnx.ml",
        keys_strings=[f"w{i}" for i in range(words)],
        values_int64s=list(range(words)),
    )
    x, y = models.tensor("x", [1], TensorProto.STRING), models.tensor("y", [1], TensorProto.INT64)
    return models.build([node], [x], [y])


def square():
    return numpy_helper.from_array(np.ones((1200, 1200), "f"), "w")


def half_floats():
    nodes = [
        helper.make_node("Cast", ["w"], ["wide"], to=TensorProto.FLOAT),
        helper.make_node("Cast", ["x"], ["a"], to=TensorProto.FLOAT),
        helper.make_node("MatMul", ["a", "wide"], ["b"]),
        helper.make_node("Cast", ["b"], ["y"], to=TensorProto.FLOAT16),
    ]
    weights = numpy_helper.from_array(np.ones((1200, 4800), "e"), "w")
    x = models.tensor("x", [1, 1200], TensorProto.FLOAT16)
    y = models.tensor("y", [1, 4800], TensorProto.FLOAT16)
    return models.build(nodes, [x], [y], [weights])


def tied_weights():
    nodes = [
        helper.make_node("Gather", ["w", "x"], ["row"]),
        helper.make_node("MatMul", ["row", "w"], ["y"]),
    ]
    x, y = models.tensor("x", [1], TensorProto.INT64), models.tensor("y", [1, 1200])
    return models.build(nodes, [x], [y], [square()])


def weights_in_a_subgraph():
    def branch(node, weights):
        return helper.make_graph([node], "branch", [], [models.tensor("z", None)], weights)

    node = helper.make_node(
        "If",
        ["choice"],
        ["y"],
        then_branch=branch(helper.make_node("MatMul", ["x", "w"], ["z"]), [square()]),
        else_branch=branch(helper.make_node("Abs", ["x"], ["z"]), []),
    )
    inputs = [models.tensor("x", [1, 1200]), models.tensor("choice", [], TensorProto.BOOL)]
    return models.build([node], inputs, [models.tensor("y", None)])


SIDE = 1024
COMPUTED = 4 * SIDE * SIDE  # bytes, of each "c" below
ONE = numpy_helper.from_array(np.ones(1, "f"))
make_node = helper.make_node


def adding_c(nodes, x_shape=(1,), **constants):
    """y = x + c, where the nodes compute c."""
    constants = {"shape": np.array([SIDE, SIDE]), "one": np.ones((1, 1), "f"), **constants}
    return models.build(
        [*nodes, make_node("Add", ["x", "c"], ["y"])],
        [models.tensor("x", x_shape)],
        [models.tensor("y", None)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )


def mask():
    return adding_c([make_node("ConstantOfShape", ["shape"], ["c"], value=ONE)])


def expanded_as_torch_exports_it():
    nodes = [
        make_node("Constant", [], ["wanted"], value=numpy_helper.from_array(np.array([SIDE] * 2))),
        make_node("Constant", [], ["minus one"], value_int=-1),
        make_node("Equal", ["wanted", "minus one"], ["is free"]),
        make_node("Where", ["is free", "ones", "wanted"], ["target"]),
        make_node("Expand", ["one", "target"], ["c"]),
    ]
    return adding_c(nodes, ones=np.array([1, 1]))


def shaped_like_the_input(x_shape=(SIDE,)):
    nodes = [
        make_node("Relu", ["x"], ["hidden"]),
        make_node("Shape", ["hidden"], ["side"]),
        make_node("Concat", ["side", "side"], ["square"], axis=0),
        make_node("ConstantOfShape", ["square"], ["full"], value=ONE),
        make_node("Trilu", ["full"], ["c"]),
    ]
    return adding_c(nodes, x_shape)


def mask_in_one_branch():
    def branch(source):
        nodes = [make_node("Tile", ["one", source], ["t"]), make_node("Add", ["x", "t"], ["z"])]
        return helper.make_graph(nodes, source, [], [models.tensor("z", None)])

    nodes = [
        make_node("IsNaN", ["x"], ["choice"]),
        make_node("If", ["choice"], ["c"], then_branch=branch("ones"), else_branch=branch("shape")),
    ]
    return adding_c(nodes, ones=np.array([1, 1]))


COMPUTING = {
    "ConstantOfShape": mask,
    "Expand": expanded_as_torch_exports_it,
    "Shape": shaped_like_the_input,
    "subgraph": mask_in_one_branch,
    "Range": lambda: adding_c(
        [make_node("Range", ["step", "end", "step"], ["c"])],
        step=np.float32(1),
        end=np.float32(SIDE * SIDE),
    ),
    "Cast": lambda: adding_c(
        [make_node("Cast", ["w"], ["c"], to=TensorProto.FLOAT)], w=np.ones((SIDE, SIDE), "b")
    ),
    "MatMul": lambda: adding_c(
        [make_node("MatMul", ["a", "b"], ["c"])],
        a=np.ones((SIDE, 2), "f"),
        b=np.ones((2, SIDE), "f"),
    ),
    "Transpose": lambda: adding_c(
        [make_node("Transpose", ["w"], ["c"])], w=np.ones((SIDE, SIDE), "f")
    ),
}


@pytest.mark.parametrize("name", COMPUTING)
def test_a_constant_that_the_load_computes_counts_as_a_stored_one_does(name, capfd):
    stored = adding_c([], c=np.ones((SIDE, SIDE), "f"))
    assert model_size(COMPUTING[name]()) == pytest.approx(model_size(stored), rel=0.01)
    assert capfd.readouterr() == ("", "")


def test_what_each_run_computes_does_not_count():
    assert model_size(shaped_like_the_input(["n"])) < COMPUTED / 2
    nodes = [make_node("DequantizeLinear", ["w", "scale"], ["c"])]
    quantized = adding_c(nodes, w=np.ones((SIDE, SIDE), "b"), scale=np.float32(1))
    assert model_size(quantized) < COMPUTED


def test_a_constant_that_would_crash_the_load_does_not_crash_the_estimate(tmp_path):
    nodes = [
        make_node("Div", ["least", "minus one"], ["quotient"]),
        make_node("Cast", ["quotient"], ["c"], to=TensorProto.FLOAT),
    ]
    constants = {"least": np.array(-(2**63)), "minus one": np.array(-1)}
    (path := tmp_path / "model.onnx").write_bytes(adding_c(nodes, **constants))
    code = "import sys, lifeguard.ort; print(lifeguard.ort.{}(sys.argv[1]))"
    assert children.run_clean(code.format("model_size"), path) == [str(model_size(path))]
    if platform.machine() == "x86_64":  # the control: only there does that division trap
        assert children.run(code.format("InferenceSession"), path).returncode == -signal.SIGFPE


def test_a_node_that_cannot_be_loaded_is_left_for_the_load_to_report():
    assert model_size(adding_c([make_node("Unheard", ["shape"], ["c"])])) < COMPUTED / 2


@pytest.mark.skipif(
    not hasattr(onnxruntime, "set_global_thread_pool_sizes"), reason="no global thread pools"
)
def test_computed_constants_count_in_a_program_with_global_thread_pools(tmp_path):
    code = """
        import sys
        from lifeguard.ort import model_size
        import onnxruntime

        onnxruntime.set_global_thread_pool_sizes(1, 1)
        print(model_size(sys.argv[1]))
    """
    (path := tmp_path / "model.onnx").write_bytes(mask())
    assert children.run_clean(code, path) == [str(model_size(path))]


def test_a_cache_makes_room_for_computed_constants(tmp_path):
    budget = 2.5 * model_size(adding_c([], c=np.ones((SIDE, SIDE), "f")))
    with Cache(InferenceSession, budget=int(budget), size=model_size) as cache:
        for name in "abc":
            (tmp_path / name).write_bytes(mask())
            cache.lease(tmp_path / name).release()
        assert cache.stats().evictions == 1


def in_ort_format(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_suffix(".ort"))
    options.log_severity_level = 3
    onnxruntime.InferenceSession(path, options)
    return path.with_suffix(".ort")


@pytest.mark.parametrize("make", [many_nodes, vocabulary, tied_weights, weights_in_a_subgraph])
def test_an_ort_file_counts_about_as_its_model_does(tmp_path, make):
    (path := tmp_path / "model.onnx").write_bytes(make())
    assert model_size(in_ort_format(path)) == pytest.approx(model_size(path), rel=0.3)


def test_an_ort_file_that_is_cut_short_is_left_for_the_load_to_report(tiny_path):
    whole = in_ort_format(tiny_path).read_bytes()
    for length in range(8, len(whole), 16):
        assert model_size(whole[:length]) < 2 << 20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs a heap that can be trimmed")
def test_the_estimate_covers_models_that_take_much_more_than_their_files(tmp_path):
    code = """
        import ctypes, sys
        from lifeguard.ort import InferenceSession
        from tests.ort.runs import resident_bytes, with_threads

        def at_rest():
            ctypes.CDLL(None).malloc_trim(0)
            return resident_bytes()

        sessions = []
        for path in sys.argv[1:]:
            sessions.append(InferenceSession(path, with_threads(1)))  # brings its kernels' code in
            before = at_rest()
            sessions.append(InferenceSession(path, with_threads(1)))
            print(at_rest() - before)
    """
    makers = [many_nodes, vocabulary, half_floats, tied_weights, weights_in_a_subgraph, mask]
    paths = [tmp_path / f"{make.__name__}.onnx" for make in makers]
    for path, make in zip(paths, makers, strict=True):
        path.write_bytes(make())
    paths += [in_ort_format(paths[makers.index(make)]) for make in (many_nodes, tied_weights)]
    lines = children.run_clean(code, *paths, env=children.UNPOISONED)
    for path, taken in zip(paths, map(int, lines), strict=True):
        assert taken <= model_size(path) < 3 * taken, path.name


def test_a_long_list_is_not_read_item_by_item(monkeypatch):
    def count_steps(model):
        steps = []
        with monkeypatch.context() as patch:
            real = protobuf._varint
            patch.setattr(protobuf, "_varint", lambda *args: steps.append(None) or real(*args))
            model_size(model)
        return len(steps)

    assert count_steps(vocabulary(80_000)) == count_steps(vocabulary(40_000))


@pytest.mark.slow
def test_the_estimate_is_near_what_a_real_model_takes():
    code = """
        import sys
        from lifeguard.ort import InferenceSession
        from tests.ort.runs import resident_bytes

        before = resident_bytes()
        with InferenceSession(sys.argv[1]):
            print(resident_bytes() - before)
    """
    path = models.minilm()
    [taken] = children.run_clean(code, path, env=children.UNPOISONED)
    assert 0.9 < model_size(path) / int(taken) < 1.6
