from types import SimpleNamespace

import pytest

from benchmarks.serving.random_qwen import CONFIG, HYBRID
from logitline_protocol.engine import LoadError
from logitline_worker.backends.cpu.cache import unit_bytes
from logitline_worker.backends.group.ops import Gather
from logitline_worker.backends.group.share import Share
from logitline_worker.backends.passes import split
from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.models.registry import build, read_family

SHAPES = {"qwen2": CONFIG, "qwen3_5_text": HYBRID}


def graph_of(family):
    return build(read_family(SHAPES[family] | {"model_type": family}), Tensors())


def share_of(graph, rank, size):
    return Share(graph, SimpleNamespace(rank=rank, size=size)).graph


def sizes(graph):
    """Of the weights, and of one unit of each part of the cache."""
    return sum(weight.size for weight in graph.weights), *unit_bytes(split(graph, frees_windows=True).layout)


@pytest.mark.parametrize("family", SHAPES)
@pytest.mark.parametrize("rank", [0, 1])
def test_one_of_two_ranks_has_half_of_the_weights_and_the_cache_and_four_gathers_a_layer(family, rank):
    whole = graph_of(family)
    share = share_of(whole, rank, 2)
    assert all(own <= 0.51 * size for own, size in zip(sizes(share), sizes(whole), strict=True))
    gathers = sum(isinstance(op, Gather) for op, _ in share.nodes)
    assert gathers == 4 * SHAPES[family]["num_hidden_layers"] + 2  # and the embedding's, and the logits'


def test_more_ranks_than_heads_are_refused_without_any_weight():
    with pytest.raises(LoadError, match="--tensor-parallel 3 is more than the model's key-value heads"):
        share_of(graph_of("qwen2"), 0, 3)
