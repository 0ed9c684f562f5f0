"""AttrAsOp with its UT-Zappos terms: as the paper states it, and with the project's algebra."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding, relu

from benchmarks.pytorch.training import (
    Baseline,
    Indices,
    Points,
    Scalar,
    distance,
    linear,
    other_than,
    parameter,
)
from hidc_tce_jax.methods.contract import Task


class Plain(Baseline):
    """Gathers one matrix for each example."""

    listed: Float[Tensor, "objects attributes"]

    def __init__(self, settings: Any, task: Task, params: Mapping[str, Any]) -> None:
        super().__init__(settings, task)
        self.operators = parameter(params["operators"])
        self.objects = parameter(params["object_embeddings"])
        self.encoder = linear(params["image_encoder"])
        self.h_a, self.h_o = (linear(params["classifiers"][p]) for p in ("attribute", "object"))
        # These are hardly ever drawn, unless the object has no other attribute.
        listed = torch.full((task.num_objects, task.num_attributes), 1e-9)
        listed[self.seen_pairs[:, 1], self.seen_pairs[:, 0]] = 1
        self.register_buffer("listed", listed)

    def draw(self, seen_rows: Indices) -> tuple[Tensor, ...]:
        a, o = self.seen_pairs[seen_rows].T
        others = torch.multinomial(self.listed[o].scatter(1, a[:, None], 0), 1)[:, 0]
        return self.seen_pairs[other_than(seen_rows, len(self.seen_pairs))], others, others

    def forward(
        self,
        features: Points,
        a: Indices,
        o: Indices,
        negatives: Int[Tensor, "batch 2"],
        _: Indices,
        c: Indices,
    ) -> Scalar:
        settings, image = self.settings, relu(self.encoder(features))
        not_a, not_o = negatives.T
        positive, negative, one_way, other_way = self.compose(a, o, not_a, not_o, c)
        gap = distance(image, positive) - distance(image, negative)
        aux = cross_entropy(self.h_a(positive), a) + cross_entropy(self.h_o(positive), o)
        return (
            relu(gap + settings.margin).mean()
            + settings.aux_weight * aux
            + settings.commutative_weight * (one_way - other_way).square().sum(1).mean()
        )

    def compose(
        self, a: Indices, o: Indices, not_a: Indices, not_o: Indices, c: Indices
    ) -> tuple[Points, ...]:
        """Returns A(o), A'(o'), A(C(o)) and C(A(o))."""

        def apply(matrices: Float[Tensor, "batch size size"], x: Points) -> Points:
            return relu(torch.bmm(matrices, x[:, :, None])[:, :, 0])

        right, wrong, other = (self.operators.index_select(0, index) for index in (a, not_a, c))
        vectors = embedding(o, self.objects)
        positive, negative = apply(right, vectors), apply(wrong, embedding(not_o, self.objects))
        return positive, negative, apply(right, apply(other, vectors)), apply(other, positive)


class Factored(Plain):
    """Applies every matrix to every object, and again to every result, in two products."""

    def compose(
        self, a: Indices, o: Indices, not_a: Indices, not_o: Indices, c: Indices
    ) -> tuple[Points, ...]:
        count, size, _ = self.operators.shape
        stacked = self.operators.flatten(0, 1)
        once = relu(self.objects @ stacked.T).reshape(-1, size)
        twice = relu(once @ stacked.T).reshape(-1, size)
        right, other = o * count + a, o * count + c
        positive, negative = embedding(torch.stack([right, not_o * count + not_a]), once)
        one_way, other_way = embedding(torch.stack([other * count + a, right * count + c]), twice)
        return positive, negative, one_way, other_way
