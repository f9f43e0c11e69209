"""Mixtures of experts: what their configs have in common, and their block."""

from torch import Tensor

from logitline_protocol.engine import LoadError
from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.adapters import Arrangement, Layer
from logitline_worker.graph.ops import Activation, Experts, Route
from logitline_worker.graph.values import Value, apply
from logitline_worker.graph.weight import Weight, joined

# transformers takes either for the number of experts.
COUNT_SPELLINGS = ("num_experts", "num_local_experts")


def routed(
    logits: Value, chosen: int, layer: int, *, renormalized: bool = True, scales: Weight | None = None
) -> Value:
    if chosen > logits.width:
        raise LoadError(f"config.json sets num_experts_per_tok to {chosen}, but has {logits.width} experts")
    return apply(Route(logits, chosen, renormalized, scales, layer))


def mixture(
    x: Value,
    route: Value,
    weights: Tensors,
    matrices: tuple[Weight, Weight],
    activation: Activation,
    *,
    biases: tuple[Weight | None, Weight | None] = (None, None),
    gates_first: Arrangement = Tensor.contiguous,
) -> Value:
    """`weights` names the experts, and `gates_first` is for a gate_up_proj that has another order."""
    count, hidden, width = matrices[1].shape
    names = [weights.full_name(str(expert)) for expert in range(count)]
    ups = (
        (
            Layer(f"{name}.gate_up_proj", 2 * width, 0, gates_first),
            Layer(f"{name}.gate_proj", width),
            Layer(f"{name}.up_proj", width, width),
        )
        for name in names
    )
    downs = ((Layer(f"{name}.down_proj", hidden),) for name in names)
    return apply(Experts(x, route, activation, *matrices, *biases, (*ups, *downs)))


def expert_matrices(
    weights: Tensors,
    count: int,
    hidden: int,
    width: int,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> tuple[Weight, Weight]:
    """Up and down. A checkpoint has one tensor of each, as transformers keeps them, or three an expert."""
    if "gate_up_proj" in weights:
        return weights.take("gate_up_proj", count, 2 * width, hidden), weights.take(
            "down_proj", count, hidden, width
        )
    gate, up, down = names
    ups = [weights.take(f"{n}.{name}.weight", width, hidden) for n in range(count) for name in (gate, up)]
    downs = [weights.take(f"{n}.{down}.weight", hidden, width) for n in range(count)]
    return _by_expert(joined(ups), count), _by_expert(joined(downs), count)


def _by_expert(weight: Weight, count: int) -> Weight:
    return weight.changed(lambda rows: rows.view(count, -1, rows.shape[1]))
