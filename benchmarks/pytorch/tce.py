"""TCE, with the equations' numbers: as the paper states it, and with the project's algebra."""

from collections.abc import Mapping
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
    distances_to_rows,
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
        """Follows Eqs. 5 and 6."""
        hidden = self.g_a_hidden(torch.cat([embedding(a, self.e_a), prototypes], dim=-1))
        return prototypes + self.g_a_output(relu(hidden))

    def total(
        self, cls: Scalar, gap: Tensor, rec: Scalar, op: Scalar, pairs: Tensor, sampled: Tensor
    ) -> Scalar:
        """Follows Eqs. 8 and 10 to 13."""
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
        near, far = distances_to_rows(image, prototypes, o, not_o)
        op = cross_entropy(embedding(o, self.h_prototype(prototypes)), o)
        op = op + relu(near - far + self.settings.object_margin).mean()

        half_a, half_o = self.hidden_a(self.e_a), self.hidden_o(prototypes)
        concept = a * self.num_objects + o
        wanted = torch.cat([concept, not_concept, sampled.flatten()])
        if len(half_a) * len(half_o) <= len(wanted):
            every = (prototypes + self.g_a_output(relu(half_a[:, None] + half_o))).flatten(0, 1)
            positive, pairs = embedding(concept, every), embedding(sampled, every)
            near, far = distances_to_rows(image, every, concept, not_concept)
        else:
            each_a, each_o = wanted // self.num_objects, wanted % self.num_objects
            hidden = embedding(each_a, half_a) + embedding(each_o, half_o)
            composed = embedding(each_o, prototypes) + self.g_a_output(relu(hidden))
            positive, negative, rest = composed.split([len(a), len(a), sampled.numel()])
            pairs = rest.unflatten(0, sampled.shape)
            near, far = distance(image, positive), distance(image, negative)
        cls = cross_entropy(self.h_a(positive), a) + cross_entropy(self.h_o(positive), o)
        return self.total(cls, near - far, mse_loss(image, positive), op, pairs, sampled)
