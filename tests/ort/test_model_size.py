import platform

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from lifeguard.ort import model_size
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
    assert WEIGHTS < model_size(str(path)) < 2 * WEIGHTS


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
    makers = [many_nodes, vocabulary, half_floats, tied_weights, weights_in_a_subgraph]
    paths = [tmp_path / f"{make.__name__}.onnx" for make in makers]
    for path, make in zip(paths, makers, strict=True):
        path.write_bytes(make())
    lines = children.run_clean(code, *paths, env={"MALLOC_PERTURB_": "0"})
    for path, taken in zip(paths, map(int, lines), strict=True):
        assert taken <= model_size(path) < 3 * taken, path.name


def test_a_long_list_is_not_read_item_by_item(monkeypatch):
    def count_steps(model):
        steps = []
        with monkeypatch.context() as patch:
            real = protobuf._varint
            patch.setattr(protobuf, "_varint", lambda file: steps.append(None) or real(file))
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
    [taken] = children.run_clean(code, path, env={"MALLOC_PERTURB_": "0"})
    assert 0.9 < model_size(path) / int(taken) < 1.6
