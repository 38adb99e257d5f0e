import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from lifeguard.ort import model_size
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
    assert model_size(path) == int(1.5 * path.stat().st_size) + (1 << 20)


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
