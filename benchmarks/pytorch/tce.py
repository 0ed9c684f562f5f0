"""TCE, with the equations' numbers: as the paper states it, and with the project's algebra."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding, mse_loss, relu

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
    """A prototype and a translation are worked out for each example."""

    words_a: Float[Tensor, "attributes word_size"]
    words_o: Float[Tensor, "objects word_size"]

    def __init__(self, settings: Any, task: Task, params: Mapping[str, Any]) -> None:
        super().__init__(settings, task)
        self.register_buffer("words_a", torch.tensor(task.attribute_vectors))
        self.register_buffer("words_o", torch.tensor(task.object_vectors))
        self.e_a = parameter(params["attribute_embeddings"])
        self.e_o = parameter(params["object_embeddings"])
        self.encoder, self.g_o = linear(params["image_encoder"]), linear(params["prototype"])
        self.g_a_output = linear(params["translation_output"])
        self.h_prototype = linear(params["prototype_classifier"])
        self.h_a = linear(params["attribute_classifier"])
        self.h_o = linear(params["object_classifier"])
        self.make_hidden_layer(params["translation_hidden"])

    def make_hidden_layer(self, halves: Mapping[str, Any]) -> None:
        self.g_a_hidden = linear(halves["attribute"], halves["object"])

    def draw(self, seen_rows: Indices) -> tuple[Tensor, ...]:
        count = self.num_attributes * self.num_objects
        not_a, not_o = self.seen_pairs[other_than(seen_rows, len(self.seen_pairs))].T
        first = torch.randint(count, (self.settings.rvc_pairs,), device=seen_rows.device)
        return (
            other_than(self.seen_pairs[seen_rows, 1], self.num_objects),
            not_a * self.num_objects + not_o,
            torch.stack([first, other_than(first, count)]),
        )

    def forward(
        self,
        features: Points,
        a: Indices,
        o: Indices,
        not_o: Indices,
        not_concept: Indices,
        sampled: Int[Tensor, "2 rvc_pairs"],
    ) -> Scalar:
        settings, image = self.settings, relu(self.encoder(features))
        prototype, other = (self.g_o(embedding(index, self.e_o)) for index in (o, not_o))  # Eq. 1
        gap = distance(image, prototype) - distance(image, other)
        op = cross_entropy(self.h_prototype(prototype), o)  # Eqs. 2 to 4
        op = op + relu(gap + settings.object_margin).mean()

        positive = self.translate(a, prototype)
        negative, pairs = self.compose(not_concept), self.compose(sampled)
        cls = cross_entropy(self.h_a(positive), a) + cross_entropy(self.h_o(positive), o)  # Eq. 7
        gap = distance(image, positive) - distance(image, negative)
        return self.total(cls, gap, mse_loss(image, positive), op, pairs, sampled)

    def compose(self, concepts: Tensor) -> Tensor:
        prototypes = self.g_o(embedding(concepts % self.num_objects, self.e_o))
        return self.translate(concepts // self.num_objects, prototypes)

    def translate(self, a: Tensor, prototypes: Tensor) -> Tensor:
        """Eqs. 5 and 6"""
        hidden = self.g_a_hidden(torch.cat([embedding(a, self.e_a), prototypes], dim=-1))
        return prototypes + self.g_a_output(relu(hidden))

    def total(
        self, cls: Scalar, gap: Tensor, rec: Scalar, op: Scalar, pairs: Tensor, sampled: Tensor
    ) -> Scalar:
        """Eqs. 8 and 10 to 13"""
        settings = self.settings
        words = self.words_a[sampled // self.num_objects] + self.words_o[sampled % self.num_objects]
        variance = (distance(*pairs) / distance(*words)).var(correction=0)
        return (
            settings.cls_weight * cls
            + settings.tri_weight * relu(gap + settings.concept_margin).mean()
            + settings.rec_weight * rec
            + settings.op_weight * op
            + settings.rvc_weight * relu(variance - settings.rvc_margin)
        )


class Factored(Plain):
    """Tables are projected once a step, and a small vocabulary is composed whole."""

    def make_hidden_layer(self, halves: Mapping[str, Any]) -> None:
        self.hidden_a, self.hidden_o = linear(halves["attribute"]), linear(halves["object"])

    def forward(
        self,
        features: Points,
        a: Indices,
        o: Indices,
        not_o: Indices,
        not_concept: Indices,
        sampled: Int[Tensor, "2 rvc_pairs"],
    ) -> Scalar:
        image, prototypes = relu(self.encoder(features)), self.g_o(self.e_o)
        near, far = (distance(image, embedding(index, prototypes)) for index in (o, not_o))
        op = cross_entropy(embedding(o, self.h_prototype(prototypes)), o)
        op = op + relu(near - far + self.settings.object_margin).mean()

        wanted = [a * self.num_objects + o, not_concept, sampled]
        positive, negative, pairs = self.compose_all(prototypes, wanted)
        cls = cross_entropy(self.h_a(positive), a) + cross_entropy(self.h_o(positive), o)
        gap = distance(image, positive) - distance(image, negative)
        return self.total(cls, gap, mse_loss(image, positive), op, pairs, sampled)

    def compose_all(self, prototypes: Tensor, wanted: Sequence[Tensor]) -> list[Tensor]:
        half_a, half_o = self.hidden_a(self.e_a), self.hidden_o(prototypes)
        if len(half_a) * len(half_o) <= sum(concepts.numel() for concepts in wanted):
            every = prototypes + self.g_a_output(relu(half_a[:, None] + half_o))
            return [embedding(concepts, every.flatten(0, 1)) for concepts in wanted]
        parts = [(concepts // self.num_objects, concepts % self.num_objects) for concepts in wanted]
        return [
            embedding(o, prototypes)
            + self.g_a_output(relu(embedding(a, half_a) + embedding(o, half_o)))
            for a, o in parts
        ]
