"""From JPEGs to a trained head, as a PyTorch user's script would. The labels are drawn."""

import argparse
import pathlib

import numpy as np
import torch
from safetensors.numpy import load_file

from benchmarks.pytorch import DEVICE
from benchmarks.pytorch.extraction import extract, in_bfloat16, make_loader
from benchmarks.pytorch.finetuning import make_head
from benchmarks.pytorch.resnet import ResNet18
from benchmarks.pytorch.steps import adam_step
from feature_extraction.common.cores import usable_cores
from feature_extraction.images import Preprocessing


def train(options: argparse.Namespace) -> None:
    network, stored = ResNet18(load_file(options.weights)).forward, options.output / "features.npy"
    whole = Preprocessing(options.side, options.side, whole=True)
    paths = sorted(options.images.iterdir())
    # The loader ends with this call. Its thread that pins memory would spoil a graph's capture.
    extract(
        in_bfloat16(network) if options.best else network,
        make_loader(paths, 128, usable_cores(), whole, "fork"),
        stored,
    )
    features = torch.tensor(np.load(stored)[: options.train], device=DEVICE)
    labels = torch.randint(options.pairs, (len(features),), device=DEVICE)
    head = make_head(features.shape[1], options.pairs)
    step = adam_step(
        lambda rows: torch.nn.functional.cross_entropy(head(features[rows]), labels[rows]),
        head.parameters(),
        is_graphed=options.best,
    )
    for _ in range(options.epochs):
        for rows in torch.randperm(len(features), device=DEVICE).split(options.batch):
            step(rows)
    torch.save(head.state_dict(), options.output / "head.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("weights", "images", "output"):
        parser.add_argument(f"--{name}", type=pathlib.Path, required=True)
    for name in ("side", "train", "pairs", "epochs", "batch", "best"):
        parser.add_argument(f"--{name}", type=int, required=True)
    train(parser.parse_args())
