"""Reads a page back as a browser would, and makes runs whose scores are known."""

import dataclasses
import html.parser
from xml.etree import ElementTree

import numpy as np

from hidc_tce_jax.data.labels import Vocabulary, rows_of
from hidc_tce_jax.evaluation.candidates import Candidates
from hidc_tce_jax.evaluation.summary import summarise
from hidc_tce_jax.runs.folder import HeldOut
from hidc_tce_jax.runs.run import Run
from hidc_tce_jax.scoring.trained_model import BestEpoch, TrainedModel

_VOID = ("meta", "link", "img", "input")


class _Parser(html.parser.HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = ElementTree.TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, {name: value or "" for name, value in attrs})
        if tag in _VOID:
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def parse(content):
    parser = _Parser()
    parser.feed(content.decode().strip())
    return parser.tree.close()


def text(element):
    return " ".join("".join(element.itertext()).split())


def section(page, name):
    return page.find(f".//section[@id='{name}']")


def notices(page):
    return " ".join(map(text, page.iterfind(".//p[@class='notice']")))


def made_up_run(like, attributes, objects, seen, unseen, labels, files, *, bias):
    """A one-seed run whose features are its scores for the listed pairs, seen ones first.

    The scores are whole numbers, so many are tied. With no bias it has no validation set.
    """
    listed = np.concatenate([seen, unseen])
    scores = np.random.RandomState(0).randint(0, 4, (len(labels), len(listed))).astype(np.float32)
    scores[np.arange(len(labels)), rows_of(labels, listed)] += 2

    class MadeUp(Run):
        def held_out(self, split, seed_index=None):
            return HeldOut(scores, labels, files)

        def summaries(self, split, top_k=1):
            candidates = Candidates(listed, (len(seen), len(unseen), 0, 0))
            return [summarise([scores], rows_of(labels, listed), candidates, top_k)]

    class MadeUpSeed(TrainedModel):
        def score_chunks(self, features, pairs):
            yield features[:, rows_of(pairs, listed)]

        def retrieved(self, features, pairs):
            return features[:, rows_of(pairs, listed)]

    run = dataclasses.replace(
        like.spec,
        settings=dataclasses.replace(like.spec.settings, num_seeds=1),
        vocabulary=Vocabulary.of_pairs(tuple(attributes), tuple(objects)),
        pairs={"train": seen, "test": unseen} | ({} if bias is None else {"val": unseen}),
    )
    seed = MadeUpSeed(run, like.seeds[0].scorer, like.seeds[0].weights, BestEpoch(0, 3, None, bias))
    return MadeUp(like.folder / "no log", run, like.epochs, [seed])
