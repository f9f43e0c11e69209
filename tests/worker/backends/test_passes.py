import numpy as np
import pytest

from logitline_protocol.engine import LoadError
from logitline_worker.backends.cpu.kernel import job_type, pack
from logitline_worker.backends.passes import refuse_missing, split
from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.models.registry import build, read_family
from tests.support.tiny_model import CONFIGS


def passes_of(family, frees_windows=False, **options):
    decoder = read_family(CONFIGS[family] | {"model_type": family, "vocab_size": 301} | options)
    return split(build(decoder, Tensors()), frees_windows=frees_windows)


def names(nodes):
    return [type(node.op).__name__ for node in nodes]


def test_a_usual_layer_is_eight_kernels_and_the_last_one_is_cut_before_its_attention():
    passes = passes_of("qwen3")
    first, rest = ["Norm", "Matmul", "StoreHeads"], ["AttendHeads", "Matmul", "Norm", "Matmul", "Matmul"]
    assert names(passes.extend) == ["Lookup", *first, *rest, *first]
    assert names(passes.read) == [*rest, "Norm", "Matmul"]
    assert passes.layout.stashed == (80, 6 * 48)


def test_a_window_that_logits_are_read_through_stays_with_its_page():
    layout = passes_of("mistral", frees_windows=True, num_hidden_layers=3).layout
    assert ([state.number for state in layout.windowed], [state.number for state in layout.paged]) == (
        [0, 1],
        [2],
    )
    assert layout.window == 5


def test_a_missing_op_is_named():
    passes = passes_of("llama")
    known = {type(node.op) for node in passes.extend if type(node.op).__name__ != "Norm"}
    with pytest.raises(LoadError, match="the op Norm, which this one does not have"):
        refuse_missing(passes, known, "this one")


def test_a_kernel_gets_each_argument_by_name_and_none_may_be_missing():
    kind, rows = job_type("x x_stride count", "scale"), np.zeros((3, 8), np.float32)[:, :5]
    assert pack(kind, scale=0.5, count=2, x=rows).item() == (rows.ctypes.data, 8, 2, 0.5)
    with pytest.raises(TypeError, match="count"):
        pack(kind, scale=0.5, x=rows)
    with pytest.raises(TypeError, match="size"):
        pack(kind, scale=0.5, count=2, x=rows, size=1)
