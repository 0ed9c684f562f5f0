"""HiDC, with the equations' numbers: as the paper states it, and with the project's algebra."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding, relu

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
    """Each example's words are projected, and each composition is g on a concatenation."""

    def __init__(self, settings: Any, task: Task, params: Mapping[str, Any]) -> None:
        super().__init__(settings, task)
        self.f_a, self.f_o = (linear(params[f"{p}_decomposer"]) for p in _PARTS)
        self.h_a, self.h_o = (linear(params[f"{p}_classifier"]) for p in _PARTS)
        self.visual_a, self.visual_o = (linear(params[f"{p}_visual_projection"]) for p in _PARTS)
        self.word_a, self.word_o = (linear(params[f"{p}_word_projection"]) for p in _PARTS)
        self.e_a, self.e_o = (parameter(params[f"{p}_embeddings"]) for p in _PARTS)
        self.anchor = linear(params["anchor"])
        self.make_composer(params["composer"])

    def make_composer(self, halves: Mapping[str, Any]) -> None:
        self.g = linear(halves["attribute"], halves["object"])

    def draw(self, seen_rows: Indices) -> tuple[Tensor, ...]:
        a, o = self.seen_pairs[seen_rows].T
        return other_than(a, self.num_attributes), other_than(o, self.num_objects)

    def forward(
        self, features: Points, a: Indices, o: Indices, not_a: Indices, not_o: Indices
    ) -> Scalar:
        settings, m = self.settings, self.settings.margin
        v_a, v_o = relu(self.f_a(features)), relu(self.f_o(features))
        cls = cross_entropy(self.h_a(v_a), a) + cross_entropy(self.h_o(v_o), o)  # Eq. 1

        x_a, x_o = self.visual_a(v_a), self.visual_o(v_o)
        gap_a, (x_a, w_a, w_not_a) = self.subspace("a", x_a, a, not_a)
        gap_o, (x_o, w_o, w_not_o) = self.subspace("o", x_o, o, not_o)
        conc = relu(gap_a + m).mean() + relu(gap_o + m).mean()  # Eq. 2

        g, anchor = self.compose, relu(self.anchor(features))
        rec = distance(g(x_a, x_o), anchor.detach()).mean()  # Eq. 3

        both, wrong_a, wrong_o = g(w_a, w_o), g(w_not_a, w_o), g(w_a, w_not_o)
        with torch.no_grad():  # Eqs. 5 and 6
            alpha = distance(g(w_a, x_o), both) - distance(g(w_not_a, x_o), wrong_a)
            beta = distance(g(x_a, w_o), both) - distance(g(x_a, w_not_o), wrong_o)
            alpha, beta = (torch.sigmoid(settings.margin_lambda * gap) for gap in (alpha, beta))
        far = distance(anchor, g(w_not_a, w_not_o))
        comp = (  # Eq. 4
            relu(distance(anchor, both) - far + m)
            + relu(distance(anchor, wrong_a) - far + alpha * m)
            + relu(distance(anchor, wrong_o) - far + beta * m)
        ).mean()
        return (
            settings.cls_weight * cls
            + settings.conc_weight * conc
            + settings.rec_weight * rec
            + settings.comp_weight * comp
        )

    def subspace(
        self, part: str, x: Points, right: Indices, wrong: Indices
    ) -> tuple[Tensor, tuple[Points, ...]]:
        """Returns how much nearer x is to the wrong word, and three points for `compose`."""
        project, table = (self.word_a, self.e_a) if part == "a" else (self.word_o, self.e_o)
        word, negative = project(embedding(right, table)), project(embedding(wrong, table))
        return distance(x, word) - distance(x, negative), (x, word, negative)

    def compose(self, attribute: Points, object_: Points) -> Points:
        return relu(self.g(torch.cat([attribute, object_], dim=1)))


class Factored(Plain):
    """The word tables are projected once a step, and g is split into two halves."""

    def make_composer(self, halves: Mapping[str, Any]) -> None:
        self.g_a, self.g_o = linear(halves["attribute"]), linear(halves["object"])

    def subspace(
        self, part: str, x: Points, right: Indices, wrong: Indices
    ) -> tuple[Tensor, tuple[Points, ...]]:
        words = self.word_a(self.e_a) if part == "a" else self.word_o(self.e_o)
        half = self.g_a if part == "a" else self.g_o
        halves = half(words)
        near, far = distances_to_rows(x, words, right, wrong)
        return near - far, (half(x), embedding(right, halves), embedding(wrong, halves))

    def compose(self, attribute: Points, object_: Points) -> Points:
        return relu(attribute + object_)


_PARTS = ("attribute", "object")
