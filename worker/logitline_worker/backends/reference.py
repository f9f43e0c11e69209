"""Each op in plain float64, over one whole sequence. It serves nothing: the back ends are held to it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from logitline_worker.graph import ops
from logitline_worker.graph.state import KeyValues
from logitline_worker.graph.values import Add, Graph, Multiply, Op, Scale, Value
from logitline_worker.graph.weight import Weight


def evaluate(graph: Graph, tokens: Sequence[int]) -> Tensor:
    """The graph's last value, for each position."""
    run = _Run(torch.tensor(tokens))
    for node in graph.nodes:
        run.made.append(run.compute(node.op))
    return run.made[-1]


class _Run:
    def __init__(self, tokens: Tensor) -> None:
        self.made: list[Tensor] = []
        self._tokens = tokens
        self._stored: dict[KeyValues, tuple[Tensor, Tensor]] = {}

    def __getitem__(self, value: Value) -> Tensor:
        return self.made[value.base][:, value.start : value.start + value.width]

    def compute(self, op: Op) -> Tensor:
        match op:
            case Add(x, y):
                return self[x] + self[y]
            case Multiply(x, y):
                return self[x] * self[y]
            case Scale(x, factor):
                return self[x] * factor
            case ops.Embed(table, by):
                return _read(table)[self._tokens if by == "token" else torch.arange(len(self._tokens))]
            case ops.Linear(x, weight, bias):
                return self[x] @ _read(weight).T + _read(bias, 0)
            case ops.Norm(x):
                return _norm(op, self[x])
            case ops.Activate(x, activation, gated):
                return (_gate if gated else _activate)(activation, self[x])
            case ops.Rotate(x):
                return _rotate(op, self[x])
            case ops.Store(keys, values, state):
                self._stored[state] = self[keys], self[values]
                return self[keys][:, :0]
            case ops.Attend(queries, state):
                return _attend(op, self[queries], *self._stored[state])
            case ops.Route(logits):
                return _route(op, self[logits])
            case ops.Experts(x, route):
                return _experts(op, self[x], self[route])
            case ops.Convolve(x, taps):
                past = functional.pad(self[x], (0, 0, taps.shape[1] - 1, 0))
                return functional.silu((past.unfold(0, taps.shape[1], 1) * _read(taps)).sum(-1))
            case ops.DeltaRule():
                return _delta_rule(op, *(self[value] for value in op.inputs))
        raise NotImplementedError(type(op).__name__)


def _read(weight: Weight | None, absent: float = 1) -> Tensor:
    return torch.tensor(absent) if weight is None else weight.read().double()


def _heads(x: Tensor, size: int) -> Tensor:
    return x.reshape(len(x), -1, size)


def _norm(op: ops.Norm, x: Tensor) -> Tensor:
    x = _heads(x, op.size)
    if op.bias is not None:
        x = x - x.mean(-1, keepdim=True)
    x = x / (x.square().mean(-1, keepdim=True) + op.epsilon).sqrt()
    return (x * _read(op.weight) + _read(op.bias, 0)).flatten(1)


def _activate(activation: ops.Activation, x: Tensor) -> Tensor:
    match activation.name:
        case "silu":
            return functional.silu(x)
        case "gelu":
            return functional.gelu(x)
        case "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        case "sigmoid":
            return x.sigmoid()
        case "softcap":
            return (x / activation.limit).tanh() * activation.limit
        case "clamped_silu":
            x = x.clamp(max=activation.limit)
            return x * (x * activation.slope).sigmoid()


def _gate(activation: ops.Activation, x: Tensor) -> Tensor:
    gates, up = x.chunk(2, -1)
    if activation.name == "clamped_silu":
        up = up.clamp(-activation.limit, activation.limit) + 1
    return _activate(activation, gates) * up


def _rotate(op: ops.Rotate, x: Tensor) -> Tensor:
    pairs, size = len(op.rotary.frequencies), op.rotary.head_size
    cosine, sine = op.rotary.table(len(x)).double()[:, None].chunk(2, -1)
    first, second, rest = _heads(x, size).tensor_split([pairs, 2 * pairs], -1)
    return torch.cat([first * cosine - second * sine, second * cosine + first * sine, rest], -1).flatten(1)


def _attend(op: ops.Attend, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    size, count = op.state.head_size, len(queries)
    group = queries.shape[1] // keys.shape[1]
    keys, values = (_heads(part, size).repeat_interleave(group, 1) for part in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", _heads(queries, size), keys) * op.scale
    if op.softcap:
        scores = _activate(ops.Activation("softcap", op.softcap), scores)
    age = torch.arange(count)[:, None] - torch.arange(count)
    scores = scores.masked_fill((age < 0) | (age >= (op.window or count)), -torch.inf)
    sinks = _read(op.sinks, -torch.inf).reshape(-1, 1, 1).expand(len(scores), count, 1)
    weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)


def _route(op: ops.Route, logits: Tensor) -> Tensor:
    numbers = logits.argsort(dim=-1, descending=True, stable=True)[:, : op.chosen].sort().values
    weights = logits.softmax(-1).gather(1, numbers)
    if op.renormalized:
        weights = weights / weights.sum(-1, keepdim=True)
    return torch.cat([numbers, weights * _read(op.scales).expand(logits.shape[1])[numbers]], -1)


def _experts(op: ops.Experts, x: Tensor, route: Tensor) -> Tensor:
    numbers, weights = route.chunk(2, -1)
    up, down = _read(op.up), _read(op.down)
    up_bias, down_bias = (
        _read(op.up_bias, 0).expand(up.shape[:2]),
        _read(op.down_bias, 0).expand(down.shape[:2]),
    )
    total = torch.zeros_like(x)
    for expert in range(len(up)):
        out = _gate(op.activation, x @ up[expert].T + up_bias[expert]) @ down[expert].T + down_bias[expert]
        total += out * (weights * (numbers == expert)).sum(-1, keepdim=True)
    return total


def _delta_rule(
    op: ops.DeltaRule, values: Tensor, queries: Tensor, keys: Tensor, forget: Tensor, write: Tensor
) -> Tensor:
    heads = forget.shape[1]
    values = values.reshape(len(values), heads, -1)

    def unit(x: Tensor) -> Tensor:
        x = _heads(x, op.key_size)
        x = x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        return x.repeat_interleave(heads // x.shape[1], 1)

    decays = (-_read(op.log_rate).exp() * functional.softplus(forget + _read(op.forget_bias))).exp()
    state, outs = values.new_zeros(heads, op.key_size, values.shape[-1]), []
    for query, key, value, decay, strength in zip(
        unit(queries), unit(keys), values, decays, write.sigmoid(), strict=True
    ):
        state = state * decay[:, None, None]
        change = (value - torch.einsum("hk,hkv->hv", key, state)) * strength[:, None]
        state = state + key[:, :, None] * change[:, None]
        outs.append(torch.einsum("hk,hkv->hv", query, state) / op.key_size**0.5)
    return torch.stack(outs).flatten(1)
