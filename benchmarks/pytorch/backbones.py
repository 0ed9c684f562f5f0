"""A backbone's arrays as Transformers or timm computes them, from the files on."""

import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torchvision.transforms import v2


def reference_features(
    weights: str, files: Sequence[pathlib.Path], resolution: int = 0
) -> dict[str, np.ndarray]:
    """Returns the arrays by their names in a store. `resolution` is for ResNets and SigLIP."""
    pictures = [Image.open(path).convert("RGB") for path in files]
    with torch.inference_mode():
        if weights.startswith("timm/"):
            import timm

            network = timm.create_model(f"hf-hub:{weights}", pretrained=True, features_only=True)
            return _means(network.eval()(_papers_pixels(pictures, resolution)))
        config = transformers.AutoConfig.from_pretrained(weights)
        kind = config.architectures[0] if config.architectures else "AutoModel"
        model = getattr(transformers, kind).from_pretrained(weights).eval()
        if config.model_type == "resnet":
            pixels = _papers_pixels(pictures, resolution)
            return _means(model(pixels, output_hidden_states=True).hidden_states)
        processor = transformers.AutoImageProcessor.from_pretrained(weights, backend="pil")
        size = {"size": {"height": resolution, "width": resolution}} if resolution else {}
        pixels = processor(pictures, return_tensors="pt", **size)["pixel_values"]
        return _transformer(model, pixels, {"interpolate_pos_encoding": True} if size else {})


def reference_texts(weights: str, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the token ids, and the vectors at unit length."""
    model = transformers.AutoModel.from_pretrained(weights).eval()
    ids = transformers.AutoTokenizer.from_pretrained(weights)(
        [text.lower() for text in texts],
        padding="max_length",
        truncation=True,
        max_length=model.config.text_config.max_position_embeddings,
        return_tensors="pt",
    )["input_ids"]
    with torch.inference_mode():
        vectors = model.get_text_features(ids).pooler_output
    return ids.numpy(), torch.nn.functional.normalize(vectors).numpy()


def _papers_pixels(pictures: list[Image.Image], resolution: int) -> torch.Tensor:
    side = resolution or 224
    steps = v2.Compose(
        [
            v2.Resize(side * 256 // 224),
            v2.CenterCrop(side),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    return torch.stack([steps(picture) for picture in pictures])


def _means(maps: Sequence[torch.Tensor]) -> dict[str, np.ndarray]:
    names = ("stage1", "stage2", "stage3", "features")
    return {name: stage.mean((2, 3)).numpy() for name, stage in zip(names, maps[-4:], strict=True)}


def _transformer(
    model: Any, pixels: torch.Tensor, options: dict[str, bool]
) -> dict[str, np.ndarray]:
    is_clip, is_siglip = (name in model.config.model_type for name in ("clip", "siglip"))
    tower = getattr(model, "vision_model", model.base_model)
    outputs = tower(pixels, output_hidden_states=True, **options)
    summary = outputs.pooler_output if is_clip or is_siglip else outputs.last_hidden_state[:, 0]
    arrays = {"features": getattr(model, "visual_projection", torch.nn.Identity())(summary)}
    states = outputs.hidden_states
    for number in (1, 2, 3, 4):
        tokens = states[(len(states) - 1) * number // 4][:, int(not is_siglip) :]
        arrays[f"stage{number}"] = torch.layer_norm(tokens, tokens.shape[-1:]).mean(1)
    return {name: values.numpy() for name, values in arrays.items()}
