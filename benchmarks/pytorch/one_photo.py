"""Names one photo with timm, as a PyTorch user's script would: python -m ... WEIGHTS PHOTO"""

import sys
from collections.abc import Callable

import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn


def load(weights: str) -> Callable[[str], list[int]]:
    """ResNet-18 from a local file, under a head of the recommended model's size."""
    backbone = timm.create_model("resnet18")
    backbone.load_state_dict(load_file(weights))
    backbone.reset_classifier(0)
    head = nn.Linear(512, 512), nn.LayerNorm(512), nn.ReLU(), nn.Linear(512, 116)
    model = nn.Sequential(backbone, *head).eval()
    transform = timm.data.create_transform(224)

    @torch.inference_mode()
    def predict(photo: str) -> list[int]:
        pixels = transform(Image.open(photo).convert("RGB"))
        return model(pixels[None]).softmax(1).topk(5).indices[0].tolist()

    return predict


if __name__ == "__main__":
    print(load(sys.argv[1])(sys.argv[2]))
