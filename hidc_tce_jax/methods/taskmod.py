"""TaskMod (TMN): Purushwalkam et al., "Task-Driven Modular Networks for Zero-Shot Compositional
Learning", ICCV 2019.

Layers of small modules turn an image into one score. The pair sets the gates between the modules,
so every image goes through the network once for each candidate.

That work is done in tiles of one pair and several images, with the images on the last axis. Each
module's output has a 1 appended, which the gates keep since they sum to 1. A module's norms and
linear map are then one matrix, and a layer is two matrix products and a ReLU.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from feature_extraction.common.errors import InputError
from hidc_tce_jax import sampling
from hidc_tce_jax.arrays import in_blocks
from hidc_tce_jax.layers import Constant, batch_norm, linear
from hidc_tce_jax.methods.contract import Batch, Loss, Method, Sampler, Task
from hidc_tce_jax.settings import at_least

Images = Float[Array, "n modules affine"]  # "affine" is a module's size and 1.
Gates = Float[Array, "pairs targets modules"]
Tiles = Float[Array, "_ _ affine width"]  # The first axes are the tiles and the modules.
Matrices = Float[Array, "_ _ affine"]  # One for each module.
Moments = Float[Array, "_ affine affine"]  # Each module's sum of its inputs' outer products.
_MOST_IMAGES_PER_TILE = 320
# A CPU wants a block in its cache, and an accelerator wants few blocks.
_CPU_FLOATS_PER_BLOCK, _FLOATS_PER_BLOCK = 2**17, 2**23


@dataclasses.dataclass(frozen=True)
class TaskModSettings:
    size: int = at_least(1, default=16)
    modules: int = at_least(1, default=24)
    layers: int = at_least(1, default=3)
    gate_size: int = at_least(1, default=64)
    negatives: int | Literal["all"] = at_least(1, default=600)
    pair_dropout: float = 0.0  # It is not traced, because it decides the shapes.

    def __post_init__(self) -> None:
        if not 0 <= self.pair_dropout < 1:
            raise InputError(
                "config.model.pair_dropout must be at least 0 and below 1, "
                f"not {self.pair_dropout}."
            )


class _Gate(nnx.Module):
    """Weighs each edge, given a pair's word vectors. The edges that enter a module sum to 1."""

    def __init__(self, settings: TaskModSettings, word_size: int, rngs: nnx.Rngs) -> None:
        self.modules = settings.modules
        edges = ((settings.layers - 1) * settings.modules + 1) * settings.modules
        self.hidden = nnx.Param(0.1 * rngs.normal((2 * word_size, settings.gate_size)))
        self.norm = batch_norm(settings.gate_size, rngs)
        # Nearly even gates. Exactly even ones give every pair one score, and the modules a first
        # gradient of pure rounding noise, which Adam scales up to a full step.
        self.output = nnx.Param(0.01 * rngs.normal((settings.gate_size, edges)))

    def embed(
        self,
        attributes: Float[Array, "attributes word_size"],
        objects: Float[Array, "objects word_size"],
        pairs: Int[Array, "pairs 2"],
    ) -> Float[Array, "pairs gate_size"]:
        upper, lower = jnp.split(self.hidden[...], 2)
        x = (attributes @ upper)[pairs[:, 0]] + (objects @ lower)[pairs[:, 1]]
        return jax.nn.relu(self.norm(x))

    def __call__(self, pairs: Float[Array, "pairs gate_size"]) -> Gates:
        return jax.nn.softmax((pairs @ self.output[...]).reshape(len(pairs), -1, self.modules))


class _Layer(nnx.Module):
    """Modules side by side. Each is BatchNorm, linear, BatchNorm and ReLU."""

    def __init__(self, modules: int, size: int, rngs: nnx.Rngs) -> None:
        bound = size**-0.5
        # A bias ahead of a BatchNorm has no effect, so Adam would move it by rounding noise alone.
        self.before = batch_norm(modules * size, rngs, bias=False)
        self.after = batch_norm(modules * size, rngs)
        self.kernels = nnx.Param(rngs.uniform((modules, size, size), minval=-bound, maxval=bound))

    def matrices(self, moments: Moments | None) -> Matrices:
        """Returns all that comes before the ReLU. The last row passes the 1 on."""
        first = _normalise(self.before, _identity(*self.kernels.shape[:2]), moments)
        rows = _normalise(self.after, self.kernels[...].mT @ first, moments)
        return jnp.concatenate([rows, _identity(len(rows), rows.shape[2])[:, -1:, :-1]], axis=1)


class TaskMod(Method):
    Settings = TaskModSettings
    has_large_products = True
    uses_word_vectors = True

    def __init__(self, settings: TaskModSettings, task: Task, rngs: nnx.Rngs) -> None:
        self.settings = settings
        modules, size = settings.modules, settings.size
        self.seen_pairs = Constant(jnp.asarray(task.seen_pairs))
        self.attribute_embeddings = nnx.Param(jnp.asarray(task.attribute_vectors))
        self.object_embeddings = nnx.Param(jnp.asarray(task.object_vectors))
        self.gate = _Gate(settings, task.word_size, rngs)
        self.first_layer = linear(task.feature_size, modules * size, rngs, bias=False)
        self.first_norm = batch_norm(modules * size, rngs)
        self.body = nnx.List(_Layer(modules, size, rngs) for _ in range(settings.layers - 1))
        self.head_norm = batch_norm(size, rngs, bias=False)
        self.head = linear(size, 1, rngs, bias=False)
        self.num_kept = seen = len(task.seen_pairs)
        if settings.pair_dropout:
            self.num_kept = max(seen - round(settings.pair_dropout * seen), min(seen, 2))
            # Each seen pair's place in this epoch's order. The first `num_kept` are trained on.
            self.places = Constant(jnp.arange(seen))

    def begin_epoch(self, epoch: Int[Array, ""], key: PRNGKeyArray) -> None:
        if self.settings.pair_dropout:
            self.places[...] = jax.random.permutation(key, len(self.places[...]))

    def _places(self) -> Int[Array, " seen"]:
        seen = len(self.seen_pairs[...])
        return self.places[...] if self.settings.pair_dropout else jnp.arange(seen)

    def sampler(self, task: Task) -> Sampler:
        count, kept = self.settings.negatives, self.num_kept

        def draw(key: PRNGKeyArray, batch: Batch) -> Int[Array, "negatives batch"] | None:
            if count == "all" or count >= kept - 1:
                return None  # Every other kept pair is a negative.
            true = jnp.tile(self._places()[batch.seen_rows], count)
            return sampling.other_than(key, true, kept).reshape(count, -1)

        return draw

    def loss(self, batch: Batch, draws: Int[Array, "negatives batch"] | None) -> Loss:
        places, columns = self._places(), jnp.arange(len(batch.mask))
        true = places[batch.seen_rows]
        is_kept = true < self.num_kept
        # A batch without a kept image has no loss, but its norms still need something to see.
        is_used, true = is_kept | ~is_kept.any(), jnp.minimum(true, self.num_kept - 1)
        counts, most = jnp.ones((self.num_kept, len(true))), self.num_kept
        if draws is not None:
            rows, most = jnp.concatenate([true[None], draws]), len(draws) + 1
            counts = jnp.zeros_like(counts).at[rows, columns[None]].add(1)
        pairs = self.embed_pairs(self.seen_pairs[jnp.argsort(places)[: self.num_kept]])
        images = self.embed_images(batch.features, is_used[:, None])
        scores = self._score_some(images, self.gate(pairs), counts * is_used[None], most)
        losses = jax.nn.logsumexp(scores + jnp.log(counts), axis=0) - scores[true, columns]
        # The trainer's mean is over all images, and should be over the kept ones.
        factor = batch.mask.sum() / jnp.maximum((batch.mask & is_kept).sum(), 1)
        return Loss({"pair": losses * is_kept * factor}, {})

    def _score_some(
        self, images: Images, gates: Gates, counts: Float[Array, "pairs n"], most: int
    ) -> Float[Array, "pairs n"]:
        """Scores each image against the pairs that it counts, of which it has at most `most`.

        The norms see a pair and an image as often as they are counted. So a layer needs all tiles
        of the layer before, and those are all that the gradient keeps.
        """
        pairs, columns = _tiles(counts > 0, most, images[0].size)
        # A positive factor passes through every layer, and weighs the moments by its square.
        roots = jnp.sqrt(counts.at[pairs[..., None], columns].get(mode="fill", fill_value=0))
        layers, is_real = list(enumerate(self._by_layer(gates))), roots.any(axis=2)
        x: Any = columns, roots
        previous: Callable[[Any], Tiles] = functools.partial(_gather, images)
        if most == len(counts) and self.body:
            # All pairs see the same images, so the first mix's moments have a closed form.
            _, first = layers.pop(0)
            shared = _gather(images, (columns[0, :1], roots[0, :1]))
            of_gates = jnp.einsum("ptm,ptk->tmk", first, first, precision="highest")
            of_images = jnp.einsum("pmin,pkjn->mkij", shared, shared, precision="highest")
            start = self._matrices(0, jnp.tensordot(of_gates, of_images, precision="highest"))
            x = first[pairs] * is_real[..., None, None]
            previous = functools.partial(_layer, start, shared)
        for depth, entering in layers:
            x, moments = _mix_blocks(entering[pairs], previous, x, is_real)
            matrices = self._matrices(depth, moments)
            previous = functools.partial(_modules, matrices)
        scores = jnp.einsum("i,btiw->btw", matrices[0, 0], x[:, :, 0])
        scores /= jnp.maximum(roots, 1)
        return jnp.zeros_like(counts).at[pairs[..., None], columns].add(scores, mode="drop")

    def _by_layer(self, gates: Gates) -> list[Array]:
        """Returns the gates into each layer of the body, and then into the head."""
        step = self.settings.modules
        return [gates[:, start : start + step] for start in range(0, gates.shape[1], step)]

    def _matrices(self, depth: int, moments: Moments | None = None) -> Array:
        """Returns the matrices of a layer of the body or, after the last, of the head."""
        with jax.default_matmul_precision("highest"):
            if depth < len(self.body):
                return self.body[depth].matrices(moments)
            normalised = _normalise(self.head_norm, _identity(1, self.settings.size), moments)
            return self.head.kernel[...].T[None] @ normalised

    def embed_images(
        self, features: Float[Array, "n inputs"], mask: Bool[Array, "n 1"] | None = None
    ) -> Images:
        """Applies the first layer, which does not depend on the pair."""
        x = jax.nn.relu(self.first_norm(self.first_layer(features), mask=mask))
        x = x.reshape(len(features), self.settings.modules, -1)
        return jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=2)

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Float[Array, "pairs gate_size"]:
        return self.gate.embed(self.attribute_embeddings[...], self.object_embeddings[...], pairs)

    def score(
        self, images: Images, pairs: Float[Array, "pairs gate_size"]
    ) -> Float[Array, "n pairs"]:
        *body, head = (self._matrices(depth) for depth in range(self.settings.layers))

        def of_tiles(x: Tiles, gates: Gates) -> Float[Array, "pairs width"]:
            *inner, last = self._by_layer(gates)
            for some, matrices in zip(inner, body, strict=True):
                x = _layer(matrices, x, some)
            return jnp.einsum("i,piw->pw", head[0, 0], _mix(last, x)[:, 0])

        def of_images(images: Images) -> Float[Array, "width pairs"]:
            x = jnp.moveaxis(images, 0, -1)[None]
            return in_blocks(lambda some: of_tiles(x, self.gate(some)), pairs, x.size, _block()).T

        return in_blocks(of_images, images, 1, _MOST_IMAGES_PER_TILE)


def _block() -> int:
    return _CPU_FLOATS_PER_BLOCK if jax.default_backend() == "cpu" else _FLOATS_PER_BLOCK


def _tiles(
    is_wanted: Bool[Array, "pairs n"], most: int, floats_per_image: int
) -> tuple[Int[Array, "blocks tiles"], Int[Array, "blocks tiles width"]]:
    """Returns each tile's pair and images. An image is wanted at most `most` times.

    A free place has the image n. The tiles that are not needed come last.
    """
    count, n = is_wanted.shape
    # Half of a pair's last tile is wasted, so a pair that lacks some images should have several.
    width = n if most == count else min(n, 16 * -(-most * n // (64 * count)))
    tiles = min(count * -(-n // width), most * n // width + count)
    blocks = -(-tiles // max(1, _block() // (width * floats_per_image)))
    shape = blocks, -(-tiles // blocks)
    needed = -(-is_wanted.sum(axis=1) // width)
    pairs = jnp.repeat(jnp.arange(count), needed, total_repeat_length=shape[0] * shape[1])
    places = width * (needed.cumsum() - needed)[:, None] + is_wanted.cumsum(axis=1) - 1
    columns = jnp.full(len(pairs) * width, n)
    columns = columns.at[jnp.where(is_wanted, places, len(columns))].set(jnp.arange(n)[None])
    return pairs.reshape(shape), columns.reshape(*shape, width)


def _gather(
    images: Images, wanted: tuple[Int[Array, "tiles width"], Float[Array, "tiles width"]]
) -> Tiles:
    columns, roots = wanted
    return jnp.moveaxis(images[columns] * roots[..., None, None], 1, -1)


def _mix(gates: Gates, x: Tiles) -> Tiles:
    """Returns each target's gate-weighted sum of the layer before."""
    mixed = gates @ x.reshape(*x.shape[:2], -1)
    return mixed.reshape(*gates.shape[:2], *x.shape[2:])


def _modules(matrices: Matrices, x: Tiles) -> Tiles:
    # With a copy of the matrices for each tile, XLA need not transpose the tiles.
    return jax.nn.relu(jnp.broadcast_to(matrices, (len(x), *matrices.shape)) @ x)


def _layer(matrices: Matrices, x: Tiles, gates: Gates) -> Tiles:
    return _modules(matrices, _mix(gates, x))


def _mix_blocks(
    gates: Float[Array, "blocks tiles targets modules"],
    previous: Callable[[Any], Tiles],
    inputs: Any,
    is_real: Bool[Array, "blocks tiles"],
) -> tuple[Float[Array, "blocks tiles targets affine width"], Moments]:
    """Returns `_mix(gates, previous(inputs))` for each block, and the moments of all.

    The gradient computes each block again, so that it keeps nothing but `inputs`.
    """

    def mix(gates: Gates, inputs: Any) -> tuple[Tiles, Moments]:
        x = _mix(gates, previous(inputs))
        return x, _moments(x)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def mix_or_skip(block: tuple[Array, Any]) -> tuple[Tiles, Moments]:
        is_needed, arguments = block
        skip = functools.partial(optax.tree.zeros_like, jax.eval_shape(mix, *arguments))
        return jax.lax.cond(is_needed, lambda: mix(*arguments), skip)

    x, moments = jax.lax.map(mix_or_skip, (is_real.any(axis=1), (gates, inputs)))
    return x, moments.sum(axis=0)


@jax.custom_jvp
def _moments(x: Tiles) -> Moments:
    return _outer(x, x)


@_moments.defjvp
def _moments_change(primals: tuple[Tiles], tangents: tuple[Tiles]) -> tuple[Moments, Moments]:
    """Uses the symmetry, so that the gradient takes one product and not two."""
    half = _outer(tangents[0], primals[0])
    return _moments(*primals), half + half.mT


def _outer(x: Tiles, y: Tiles) -> Moments:
    return jnp.einsum("ptiw,ptjw->ptij", x, y, precision="highest").sum(axis=0)


def _identity(modules: int, size: int) -> Matrices:
    return jnp.tile(jnp.eye(size, size + 1), (modules, 1, 1))


def _normalise(norm: nnx.BatchNorm, matrices: Matrices, moments: Moments | None) -> Matrices:
    """Returns the matrices with `norm` applied to their outputs, as a call of it would.

    In training, the outputs' statistics follow from the inputs' moments.
    """
    shape = matrices.shape[:2]
    if norm.use_running_average or moments is None:
        mean, variance = norm.mean[...].reshape(shape), norm.var[...].reshape(shape)
    else:
        moments /= moments[:, -1:, -1:]
        covariance = moments - moments[:, :, -1:] * moments[:, -1:]
        mean = jnp.einsum("moi,mi->mo", matrices, moments[:, -1])
        variance = jnp.sum(matrices @ covariance * matrices, axis=2).clip(0)
        for running, value in ((norm.mean, mean), (norm.var, variance)):
            running[...] += (1 - norm.momentum) * (value.ravel() - running[...])
    assert norm.scale is not None
    gains = norm.scale[...].reshape(shape) * jax.lax.rsqrt(variance + norm.epsilon)
    offsets = (0 if norm.bias is None else norm.bias[...].reshape(shape)) - gains * mean
    scaled = gains[..., None] * matrices
    return jnp.concatenate([scaled[..., :-1], scaled[..., -1:] + offsets[..., None]], axis=2)
