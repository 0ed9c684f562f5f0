"""Writes a JAX function as an ONNX model, one primitive at a time.

JAX itself works out whatever does not depend on the inputs, so only the rest needs a rule here.
The inputs' first axis is the batch, which is the one free size.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx_ir as ir
from jax.extend.core import Jaxpr, JaxprEqn
from onnx_ir.passes.common import RemoveUnusedNodesPass

from feature_extraction.tuning import digest_of

_OPSET, _IR_VERSION = 20, 9
_LARGEST_STORED_BROADCAST = 2**20  # The runtime makes a larger one, which keeps the file small.
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")
# Their rules work out a constant in NumPy, which spares a compilation for each weight's shape.
_IN_NUMPY = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose")
_OPERATORS = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "pow", "min", "neg", "abs")},
    **{name: name.title() for name in ("sign", "exp", "log", "sqrt", "tanh", "erf", "sin", "cos")},
    **{name: name.title() for name in ("floor", "ceil", "and", "or", "not")},
    **{"lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual", "eq": "Equal"},
    **{"logistic": "Sigmoid", "copy": "Identity", "stop_gradient": "Identity"},
}
_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}

Tensor = Any  # An `ir.Value`, or the array itself if it is a constant.


def to_onnx(
    function: Callable[..., Any], inputs: Mapping[str, jax.ShapeDtypeStruct], outputs: Sequence[str]
) -> ir.Model:
    """Returns the model. It raises `NotImplementedError` for an operation without a rule."""

    def declared(name: str, array: Any) -> ir.Value:
        shape = [size if isinstance(size, int) else str(size) for size in array.shape]
        return ir.val(name, ir.DataType.from_numpy(array.dtype), shape)

    traced = jax.make_jaxpr(function)(*inputs.values())
    graph = _Graph([declared(*item) for item in inputs.items()], [], nodes=[], name="model")
    graph.opset_imports[""] = _OPSET
    results = graph.call(traced, *graph.inputs)
    for name, array, result in zip(outputs, traced.out_avals, results, strict=True):
        graph.outputs.append(output := declared(name, array))
        graph.append(ir.node("Identity", [graph.value(result)], outputs=[output]))
    model = ir.Model(graph, ir_version=_IR_VERSION, producer_name="hidc_tce_jax")
    return RemoveUnusedNodesPass()(model).model


class _Graph(ir.Graph):
    def call(self, function: Any, *inputs: Tensor) -> list[Tensor]:
        """Adds a jaxpr's nodes, and returns its outputs."""
        jaxpr: Jaxpr = getattr(function, "jaxpr", function)
        values = dict(zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> Tensor:
            return np.asarray(var.val, var.aval.dtype) if hasattr(var, "val") else values[var]

        used = set(map(id, itertools.chain(jaxpr.outvars, *(e.invars for e in jaxpr.eqns))))
        for equation in (e for e in jaxpr.eqns if not used.isdisjoint(map(id, e.outvars))):
            results = self._convert(equation, *map(read, equation.invars))
            results = results if equation.primitive.multiple_results else [results]
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _convert(self, equation: JaxprEqn, *inputs: Tensor) -> Any:
        name, params, shape = equation.primitive.name, equation.params, _result(equation).shape
        if name in _CALLS:
            return self.call(params.get("jaxpr") or params["call_jaxpr"], *inputs)
        if name == "cond" and _is_constant(inputs[0]):
            return self.call(params["branches"][int(inputs[0])], *inputs[1:])
        if 0 in shape and not equation.primitive.multiple_results:
            return np.zeros(0, _result(equation).dtype)  # To ONNX, a size of 0 often means "keep".
        if name not in _IN_NUMPY and all(map(_is_constant, inputs)) and _is_fixed(shape):
            return equation.primitive.bind(*inputs, **params)
        if name in _OPERATORS:
            return self.op(_OPERATORS[name], *inputs)
        if name not in _RULES:
            raise NotImplementedError(f"there is no rule for JAX's {name}")
        return _RULES[name](self, equation, *inputs)

    def value(self, x: Tensor) -> ir.Value:
        """Returns it as a node's input. Equal constants are stored once, and a list is int64."""
        if not _is_constant(x):
            return x
        array = np.asarray(x, np.int64 if isinstance(x, list | tuple) else None, order="C")
        name = digest_of({f"{array.dtype}{array.shape}": array})
        if name not in self.initializers:
            self.register_initializer(ir.val(name, const_value=ir.tensor(array, name=name)))
        return self.initializers[name]

    def op(self, operator: str, *inputs: Tensor, outputs: int = 1, **attributes: Any) -> Any:
        plain = {name: np.asarray(value).tolist() for name, value in attributes.items()}
        node = ir.node(operator, list(map(self.value, inputs)), plain, num_outputs=outputs)
        self.append(node)
        return node.outputs if outputs > 1 else node.outputs[0]

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        if _is_constant(x):
            return np.asarray(x).astype(dtype)
        return self.op("Cast", x, to=ir.DataType.from_numpy(np.dtype(dtype)))

    def transpose(self, x: Tensor, axes: Any) -> Tensor:
        if list(axes) == sorted(axes):
            return x
        return (
            np.asarray(x).transpose(axes) if _is_constant(x) else self.op("Transpose", x, perm=axes)
        )

    def reshape(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        sizes = [size if isinstance(size, int) else -1 for size in shape]
        return np.asarray(x).reshape(sizes) if _is_constant(x) else self.op("Reshape", x, sizes)

    def slice(self, x: Tensor, ranges: Mapping[int, Sequence[int]]) -> Tensor:
        """Takes a start, an end and a step for some axes."""
        if not ranges:
            return x
        starts, ends, steps = zip(*ranges.values(), strict=True)
        return self.op("Slice", x, starts, ends, list(ranges), steps)

    def broadcast(self, x: Tensor, old: Sequence[Any], new: Sequence[Any]) -> Tensor:
        if tuple(old) == tuple(new):
            return x
        if _is_constant(x) and _is_fixed(new) and math.prod(new) <= _LARGEST_STORED_BROADCAST:
            return np.broadcast_to(x, new)
        sizes = [1 if before == size else size for before, size in zip(old, new, strict=True)]
        batch = self.op("Shape", self.inputs[0], end=1)
        _require(all(isinstance(n, int) or str(n) == "batch" for n in sizes), "broadcast")
        parts = [[size] if isinstance(size, int) else batch for size in sizes]
        return self.op("Expand", x, self.op("Concat", *parts, axis=0))


def _is_constant(x: Tensor) -> bool:
    return not isinstance(x, ir.Value)


def _is_fixed(shape: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for size in shape)


def _shapes(equation: Any) -> list[tuple[Any, ...]]:
    return [var.aval.shape for var in equation.invars]


def _result(equation: Any) -> Any:
    return equation.outvars[0].aval


def _number(equation: JaxprEqn, value: float) -> np.ndarray:
    return np.array(value, _result(equation).dtype)


def _require(condition: object, operation: str) -> None:
    if not condition:
        raise NotImplementedError(f"there is no rule for this form of {operation}")


def _max(g: _Graph, e: JaxprEqn, x: Tensor, y: Tensor) -> Tensor:
    # A runtime joins a Relu with the convolution before it, but not a Max.
    is_relu = _is_constant(y) and np.ndim(y) == 0 and y == 0 and _result(e).dtype == np.float32
    return g.op("Relu", x) if is_relu else g.op("Max", x, y)


def _select(g: _Graph, e: JaxprEqn, which: Tensor, no: Tensor, yes: Tensor) -> Tensor:
    if _result(e).dtype == bool:  # ONNX Runtime has no Where for these.
        return g.op("Or", g.op("And", which, yes), g.op("And", g.op("Not", which), no))
    return g.op("Where", which, yes, no)


def _broadcast(g: _Graph, e: JaxprEqn, x: Tensor) -> Tensor:
    sizes = dict(zip(e.params["broadcast_dimensions"], _shapes(e)[0], strict=True))
    shape = [sizes.get(axis, 1) for axis in range(_result(e).ndim)]
    return g.broadcast(g.reshape(x, shape), shape, _result(e).shape)


def _reshape(g: _Graph, e: JaxprEqn, x: Tensor) -> Tensor:
    return g.reshape(g.transpose(x, e.params["dimensions"] or ()), _result(e).shape)


def _concatenate(g: _Graph, e: JaxprEqn, *parts: Tensor) -> Tensor:
    filled = (x for x, shape in zip(parts, _shapes(e), strict=True) if 0 not in shape)
    return g.op("Concat", *filled, axis=e.params["dimension"])


def _stack(g: _Graph, e: JaxprEqn, *parts: Tensor) -> Tensor:
    axis = e.params["axis"]
    return g.op("Concat", *(g.op("Unsqueeze", x, [axis]) for x in parts), axis=axis)


def _unstack(g: _Graph, e: JaxprEqn, x: Tensor) -> list[Tensor]:
    return [g.op("Gather", x, np.int64(n), axis=e.params["axis"]) for n in range(len(e.outvars))]


def _split(g: _Graph, e: JaxprEqn, x: Tensor) -> list[Tensor]:
    ends = np.cumsum(sizes := e.params["sizes"])
    ranges = zip(ends - sizes, ends, np.ones_like(ends), strict=True)
    return [g.slice(x, {e.params["axis"]: part}) for part in ranges]


def _window(g: _Graph, x: Tensor, shape: Any, starts: Any, sizes: Any) -> Tensor:
    """Takes a block of `sizes`, moved inside the array if need be. `starts` are by axis."""
    cut = [axis for axis, size in enumerate(sizes) if size != shape[axis]]
    _require(all(_is_constant(starts.get(axis, 0)) for axis in cut), "slice")
    firsts = {a: int(np.clip(starts.get(a, 0), 0, shape[a] - sizes[a])) for a in cut}
    return g.slice(x, {axis: (first, first + sizes[axis], 1) for axis, first in firsts.items()})


def _slice(g: _Graph, e: JaxprEqn, x: Tensor) -> Tensor:
    shape = _shapes(e)[0]
    steps = e.params["strides"] or [1] * len(shape)
    ranges = zip(e.params["start_indices"], e.params["limit_indices"], steps, strict=True)
    return g.slice(x, {a: part for a, part in enumerate(ranges) if part != (0, shape[a], 1)})


def _pad(g: _Graph, e: JaxprEqn, x: Tensor, value: Tensor) -> Tensor:
    before, after, between = zip(*e.params["padding_config"], strict=True)
    _require(not any(between), "padding")
    return g.op("Pad", x, before + after, value)


def _gather(g: _Graph, e: JaxprEqn, x: Tensor, indices: Tensor) -> Tensor:
    numbers, sizes = e.params["dimension_numbers"], e.params["slice_sizes"]
    (shape, index_shape), indexed = _shapes(e), numbers.start_index_map
    if _is_constant(indices) and len(index_shape) == 1:
        starts = dict(zip(indexed, np.asarray(indices), strict=True))
        return g.reshape(_window(g, x, shape, starts, sizes), _result(e).shape)
    # A slice that spans its axis can only start at 0.
    used = [n for n, axis in enumerate(indexed) if sizes[axis] == 1]
    indices, indexed = g.op("Gather", indices, used, axis=-1), tuple(indexed[n] for n in used)
    shared, index_axes = numbers.operand_batching_dims, list(numbers.start_indices_batching_dims)
    whole = [axis for axis in range(len(shape)) if axis not in shared + indexed]
    _require(math.prod(sizes) == math.prod(shape[axis] for axis in whole), "indexing")
    index_axes += [axis for axis in range(len(index_shape)) if axis not in index_axes]
    indices = g.cast(g.transpose(indices, index_axes), np.int64)
    indices = g.op("Min", g.op("Max", indices, [0]), [shape[axis] - 1 for axis in indexed])
    x = g.transpose(x, [*shared, *indexed, *whole])
    y = g.op("GatherND", x, indices, batch_dims=len(shared))
    # GatherND puts the indices' axes first. JAX puts the array's at `offset_dims`.
    kept = [a for a in range(len(shape)) if a not in shared + numbers.collapsed_slice_dims]
    others = [axis for axis in range(_result(e).ndim) if axis not in numbers.offset_dims]
    places = [others[axis] for axis in index_axes[:-1]]
    places += [numbers.offset_dims[kept.index(axis)] for axis in whole]
    return g.reshape(g.transpose(y, np.argsort(places)), _result(e).shape)


def _scatter_add(g: _Graph, e: JaxprEqn, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Adds whole slices at constant places along one axis. Those past its end add nothing."""
    numbers, (shape, index_shape, update_shape) = e.params["dimension_numbers"], _shapes(e)
    axis, *more = numbers.scatter_dims_to_operand_dims
    _require(_is_constant(indices) and len(index_shape) == 2 and not more, "scatter")
    order = list(numbers.update_window_dims)
    order.insert(axis, min(set(range(len(update_shape))) - set(order)))
    places = np.asarray(indices, np.int64)[:, 0]
    if not len(inside := np.flatnonzero((places >= 0) & (places < shape[axis]))):
        return x
    updates = g.op("Gather", g.transpose(updates, order), inside, axis=axis)
    places = places[inside].reshape(-1, *[1] * (len(shape) - axis - 1))
    places = g.op("Expand", places, g.op("Shape", updates))
    return g.op("ScatterElements", x, places, updates, axis=axis, reduction="add")


def _product(g: _Graph, e: JaxprEqn, *operands: Tensor) -> Tensor:
    matrices: list[Tensor] = []
    for x, shape, summed, shared in zip(
        operands, _shapes(e), *e.params["dimension_numbers"], strict=True
    ):
        free = [axis for axis in range(len(shape)) if axis not in (*summed, *shared)]
        groups = [summed, free] if matrices else [free, summed]
        sizes = [math.prod(shape[a] for a in group) for group in [*zip(shared), *groups]]
        matrices.append(g.reshape(g.transpose(x, [*shared, *groups[0], *groups[1]]), sizes))
    return g.reshape(g.op("MatMul", *matrices), _result(e).shape)


def _convolution(g: _Graph, e: JaxprEqn, x: Tensor, kernel: Tensor) -> Tensor:
    params = e.params
    _require(set(params["lhs_dilation"]) == {params["batch_group_count"]} == {1}, "convolution")
    x_axes, kernel_axes, result_axes = params["dimension_numbers"]
    y = g.op(
        "Conv",
        *(g.transpose(x, x_axes), g.transpose(kernel, kernel_axes)),
        strides=params["window_strides"],
        pads=np.transpose(params["padding"]).ravel(),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return g.transpose(y, np.argsort(result_axes))


def _max_pool(g: _Graph, e: JaxprEqn, x: Tensor) -> Tensor:
    """Pools the two middle axes of four. The check against JAX refuses any other pooling."""
    y = g.op(
        "MaxPool",
        g.transpose(x, (0, 3, 1, 2)),
        kernel_shape=e.params["window_dimensions"][1:3],
        strides=e.params["window_strides"][1:3],
        pads=np.transpose(e.params["padding"][1:3]).ravel(),
    )
    return g.transpose(y, (0, 2, 3, 1))


def _reduce(g: _Graph, e: JaxprEqn, x: Tensor) -> Tensor:
    operator, axes = _REDUCTIONS[e.primitive.name.removeprefix("reduce_")], e.params["axes"]
    return g.op(f"Reduce{operator}", x, axes, keepdims=0) if axes else x


def _arg_extreme(g: _Graph, e: JaxprEqn, x: Tensor) -> Tensor:
    operator = f"Arg{e.primitive.name.removeprefix('arg').title()}"
    return g.cast(g.op(operator, x, axis=e.params["axes"][0], keepdims=0), _result(e).dtype)


def _top_k(g: _Graph, e: JaxprEqn, x: Tensor) -> list[Tensor]:
    values, indices = g.op("TopK", x, [e.params["k"]], axis=e.params["axis"], outputs=2)
    return [values, g.cast(indices, np.int32)]


def _map(g: _Graph, e: JaxprEqn, *inputs: Tensor) -> list[Tensor]:
    """Unrolls `lax.map`, which is a scan without a carry. Its inputs have an axis more."""
    body, turns = e.params["jaxpr"], []
    _require(_result(e).ndim > body.out_avals[0].ndim, "scan")
    for turn in range(e.params["length"]):
        taken = (
            x if len(shape) == inner.ndim else _row(g, x, turn)
            for x, shape, inner in zip(inputs, _shapes(e), body.in_avals, strict=True)
        )
        turns.append([g.op("Unsqueeze", y, [0]) for y in g.call(body, *taken)])
    return [g.op("Concat", *parts, axis=0) for parts in zip(*turns, strict=True)]


def _row(g: _Graph, x: Tensor, row: int) -> Tensor:
    return np.asarray(x)[row] if _is_constant(x) else g.op("Gather", x, np.int64(row))


_RULES: dict[str, Callable[..., Any]] = {
    "argmax": _arg_extreme,
    "argmin": _arg_extreme,
    "broadcast_in_dim": _broadcast,
    "clamp": lambda g, e, low, x, high: g.op("Min", g.op("Max", x, low), high),
    "concatenate": _concatenate,
    "conv_general_dilated": _convolution,
    "convert_element_type": lambda g, e, x: g.cast(x, _result(e).dtype),
    "dot_general": _product,
    "dynamic_slice": lambda g, e, x, *starts: _window(
        g, x, _shapes(e)[0], dict(enumerate(starts)), _result(e).shape
    ),
    "erfc": lambda g, e, x: g.op("Sub", _number(e, 1), g.op("Erf", x)),
    "expm1": lambda g, e, x: g.op("Sub", g.op("Exp", x), _number(e, 1)),
    "gather": _gather,
    "integer_pow": lambda g, e, x: g.op("Pow", x, _number(e, e.params["y"])),
    "is_finite": lambda g, e, x: g.op("Less", g.op("Abs", x), np.float32(np.inf)),
    "log1p": lambda g, e, x: g.op("Log", g.op("Add", x, _number(e, 1))),
    "max": _max,
    "ne": lambda g, e, x, y: g.op("Not", g.op("Equal", x, y)),
    "pad": _pad,
    "reduce_window_max": _max_pool,
    "rem": lambda g, e, x, y: g.op("Mod", x, y, fmod=1),
    "reshape": _reshape,
    "rev": lambda g, e, x: g.slice(x, dict.fromkeys(e.params["dimensions"], (-1, -(2**63), -1))),
    "rsqrt": lambda g, e, x: g.op("Reciprocal", g.op("Sqrt", x)),
    "scan": _map,
    "scatter-add": _scatter_add,
    "select_n": _select,
    "slice": _slice,
    "split": _split,
    "square": lambda g, e, x: g.op("Mul", x, x),
    "squeeze": lambda g, e, x: g.reshape(x, _result(e).shape),
    "stack": _stack,
    "tile": lambda g, e, x: g.op("Tile", x, e.params["reps"]),
    "top_k": _top_k,
    "transpose": lambda g, e, x: g.transpose(x, e.params["permutation"]),
    "unstack": _unstack,
    **{f"reduce_{name}": _reduce for name in _REDUCTIONS},
}
