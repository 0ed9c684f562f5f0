"""Random models and pictures that PyTorch's answers were recorded for.

Record them again, with PyTorch and Transformers installed:

    python -m tests.feature_extraction.backbones.backbone_cases
"""

import json
import pathlib
import tempfile

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file

from ...support import SAMPLES

RECORDED = SAMPLES / "backbones.json"
NAMES = SAMPLES / "backbone-names.json"
_SMALL = {"hidden_size": 12, "num_hidden_layers": 4, "num_attention_heads": 3, "patch_size": 8}
_TEXT = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
_TOWER = _SMALL | {"image_size": 32, "intermediate_size": 20}
_CROP = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}
_RESNET = {"depths": [3, 4, 6, 3]}
WORDS = [
    "<pad>",
    "a",
    "photo",
    "of",
    "red",
    "green",
    "blue",
    "hat",
    "bag",
    "cup",
    "and",
    "mid",
    "calf",
    "<unk>",
    "<bos>",
    "<eos>",
]
TEXTS = ["A photo of RED hat", "", "cup " * 20, "mauve bag"]
_READER = {"vocab_size": len(WORDS), "max_position_embeddings": 10, "intermediate_size": 20}
_READER |= {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
_READER |= {"pad_token_id": 0, "bos_token_id": len(WORDS) - 2, "eos_token_id": len(WORDS) - 1}
# The model's class and settings, then the image processor's.
_CASES = {
    "vit": ("ViTForImageClassification", _TOWER, "ViT", {"size": {"height": 32, "width": 32}}),
    # Trained at a larger size than it is used at, as the real one is.
    "dinov2": ("Dinov2Model", _SMALL | {"image_size": 56, "mlp_ratio": 2}, "Bit", _CROP),
    "clip": (
        "CLIPModel",
        {"vision_config": _TOWER, "text_config": _TEXT, "projection_dim": 6},
        "CLIP",
        _CROP,
    ),
    "clip-tower": ("CLIPVisionModel", _TOWER | {"hidden_act": "gelu"}, "CLIP", _CROP),
    "clip-texts": (
        "CLIPModel",
        {"vision_config": _TOWER, "text_config": _READER, "projection_dim": 6},
        "CLIP",
        _CROP,
    ),
    # Used at another size than it was trained at.
    "siglip": (
        "SiglipModel",
        {"vision_config": _TOWER | {"image_size": 48}, "text_config": _READER},
        "Siglip",
        {"size": {"height": 32, "width": 32}},
    ),
    # Its size is no multiple of its patches', as in siglip2-so400m-patch14-384.
    "siglip-remainder": (
        "SiglipVisionModel",
        _TOWER | {"image_size": 38},
        "Siglip",
        {"size": {"height": 38, "width": 38}},
    ),
    "dinov2-remainder": (
        "Dinov2Model",
        _SMALL | {"image_size": 56, "mlp_ratio": 2},
        "Bit",
        {"size": {"shortest_edge": 41}, "crop_size": {"height": 37, "width": 37}},
    ),
    "resnet34": (
        "ResNetModel",
        _RESNET | {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]},
        None,
        None,
    ),
    "resnet50": ("ResNetForImageClassification", _RESNET, None, None),
}
# Of these, only the tensors' names and shapes are recorded: as saved, and in `state_dict()`.
_ONE_BLOCK = _SMALL | {"num_hidden_layers": 1}
_OTHERS = {
    "DINOv3": ("DINOv3ViTModel", _ONE_BLOCK | {"num_register_tokens": 4}),
    "DINOv3-gated": ("DINOv3ViTModel", _ONE_BLOCK | {"use_gated_mlp": True}),
    "DINOv3-ConvNeXt": ("DINOv3ConvNextModel", {"hidden_sizes": [4] * 4, "depths": [1] * 4}),
    "DINOv2 with registers": ("Dinov2WithRegistersModel", _ONE_BLOCK),
    "DINOv2 with SwiGLU": ("Dinov2Model", _ONE_BLOCK | {"use_swiglu_ffn": True}),
    "SigLIP 2 NaFlex": ("Siglip2VisionModel", _ONE_BLOCK),
}


def write_picture(folder, size=(75, 50)):
    """Writes a smooth picture, so that a shift of one pixel or another filter shows."""
    folder.mkdir(parents=True, exist_ok=True)
    pixels = np.random.RandomState(0).randint(0, 256, (9, 11, 3), np.uint8)
    Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST).save(folder / "picture.png")
    return folder


def write_model(folder, case):
    """Writes the folder that Transformers would save, with seeded values in every tensor."""
    folder.mkdir(parents=True, exist_ok=True)
    random, tensors = np.random.RandomState(0), {}
    pool = random.randn(100_003).astype(np.float32)
    for name, shape in (entry.split(":") for entry in case["tensors"].split()):
        shape = [int(side) for side in shape.split("x") if side]
        values = np.resize(np.roll(pool, random.randint(len(pool))), shape)
        if len(shape) > 1:
            values /= np.sqrt(np.prod(shape[1:]))
        else:
            values = 0.1 * values + name.endswith(("weight", "running_var", "lambda1"))
        tensors[name] = np.asarray(values, np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, content in case["files"].items():
        (folder / name).write_text(json.dumps(content))
    return folder


def split_into_shards(folder, name="model.safetensors", write=None):
    """Replaces a folder's weights by three shards and their index, named as Transformers does."""
    tensors, shards = load_file(folder / "model.safetensors"), {}
    (folder / "model.safetensors").unlink()
    for number in range(3):
        shard = name.replace(".", f"-0000{number + 1}-of-00003.")
        part = {key: tensors[key] for key in sorted(tensors)[number::3]}
        write(folder / shard, part) if write else save_file(part, folder / shard)
        shards |= dict.fromkeys(part, shard)
    (folder / f"{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return folder


def few(values):
    """Returns sixteen values from all over a row."""
    return values[:: max(len(values) // 16, 1)]


def _record(folder, kind, settings, processor, processing):
    import transformers

    from benchmarks.pytorch.backbones import reference_features, reference_texts

    model = getattr(transformers, kind)
    model(model.config_class(**settings)).save_pretrained(folder)
    if processor:
        getattr(transformers, f"{processor}ImageProcessorPil")(**processing).save_pretrained(folder)
    if reads := settings.get("text_config") is _READER:
        _save_tokenizer(folder, is_clip="CLIP" in kind)
    case = {
        "tensors": _shapes(load_file(folder / "model.safetensors")),
        "files": {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")},
    }
    picture = write_picture(write_model(folder, case)) / "picture.png"
    resolution = 32 if kind == "SiglipModel" else 0 if processor else 56
    arrays = reference_features(str(folder), [picture], resolution)
    if reads:
        ids, vectors = reference_texts(str(folder), TEXTS)
        case["texts"] = {"ids": ids.tolist(), "vectors": vectors.tolist()}
    return case | {"expected": {name: few(rows[0]).tolist() for name, rows in arrays.items()}}


def _shapes(tensors):
    return " ".join(f"{n}:{'x'.join(map(str, t.shape))}" for n, t in sorted(tensors.items()))


def _record_names(scratch):
    """Reads the cases that `_record` left in the folder, whose tensors all differ."""
    import transformers

    renamed, refused = {}, {}
    for name in ("vit", "dinov2", "clip-tower", "siglip-remainder"):
        model = getattr(transformers, _CASES[name][0]).from_pretrained(scratch / name)
        saved = {t.tobytes(): n for n, t in load_file(scratch / name / "model.safetensors").items()}
        renamed[name] = {saved[t.numpy().tobytes()]: n for n, t in model.state_dict().items()}
    for name, (kind, settings) in _OTHERS.items():
        model = getattr(transformers, kind)
        (model := model(model.config_class(**settings))).save_pretrained(scratch / name)
        forms = load_file(scratch / name / "model.safetensors"), model.state_dict()
        refused[name] = sorted(set(map(_shapes, forms)))
    return {"renamed": renamed, "refused": refused}


def _write(path, entries):
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _save_tokenizer(folder, is_clip):
    """CLIP has a start token, and pads with its end. SigLIP 2 has a token to pad with."""
    import tokenizers
    import transformers

    end = "<|endoftext|>" if is_clip else "<eos>"
    ids = {word: number for number, word in enumerate([*WORDS[:-1], end])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    start = "<bos> " if is_clip else ""
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        f"{start}$A {end}", special_tokens=[(t, ids[t]) for t in ("<bos>", end)]
    )
    padding = end if is_clip else "<pad>"
    transformers.TokenizersBackend(tokenizer_object=tokenizer, pad_token=padding).save_pretrained(
        folder
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        cases = {n: _record(pathlib.Path(scratch, n), *case) for n, case in _CASES.items()}
        _write(NAMES, _record_names(pathlib.Path(scratch)))
    _write(RECORDED, cases)
