"""JPEGs to features as a careful PyTorch user would: folded batch norms, channels last, workers."""

import functools
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, UInt8
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import max_pool2d
from torch.nn.utils import fuse_conv_bn_eval
from torch.utils.data import DataLoader, Dataset

from benchmarks.pytorch import DEVICE
from feature_extraction.common.cores import usable_cores
from feature_extraction.images import Preprocessing

Network = Callable[[Tensor], Tensor]
_STEPS = Preprocessing()


def _folded(tensors: Mapping[str, np.ndarray], convolution: str, norm: str, stride: int) -> Any:
    weight = torch.tensor(tensors[f"{convolution}.weight"])
    outputs, inputs, size, _ = weight.shape
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    layer.load_state_dict({"weight": weight})
    statistics = nn.BatchNorm2d(outputs)
    names = statistics.state_dict()
    statistics.load_state_dict({name: torch.tensor(tensors[f"{norm}.{name}"]) for name in names})
    return fuse_conv_bn_eval(layer.eval(), statistics.eval())


class Block(nn.Module):
    def __init__(self, tensors: Mapping[str, np.ndarray], name: str) -> None:
        super().__init__()
        stride = 2 if f"{name}.downsample.0.weight" in tensors else 1
        self.first = _folded(tensors, f"{name}.conv1", f"{name}.bn1", stride)
        self.second = _folded(tensors, f"{name}.conv2", f"{name}.bn2", 1)
        self.shortcut = nn.Identity()
        if stride > 1:
            self.shortcut = _folded(tensors, f"{name}.downsample.0", f"{name}.downsample.1", stride)

    def forward(self, x: Float[Tensor, "batch c h w"]) -> Float[Tensor, "batch c2 h2 w2"]:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


class ResNet18(nn.Module):
    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.stem = _folded(tensors, "conv1", "bn1", 2)
        names = [f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)]
        self.blocks = nn.Sequential(*(Block(tensors, name) for name in names))
        self.to(device=DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]

    def forward(self, pixels: UInt8[Tensor, "batch h w 3"]) -> Float[Tensor, "batch 512"]:
        mean, std = (torch.tensor(values, device=DEVICE) for values in (_STEPS.mean, _STEPS.std))
        x = ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)
        return self.blocks(max_pool2d(self.stem(x).relu_(), 3, 2, 1)).mean((2, 3))


def pixels_of(path: pathlib.Path) -> UInt8[np.ndarray, "h w 3"]:
    image = Image.open(path).convert("RGB")
    width, height = (int(_STEPS.resize * side / min(image.size)) for side in image.size)
    left, top = (round((side - _STEPS.crop) / 2) for side in (width, height))
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.array(image.crop((left, top, left + _STEPS.crop, top + _STEPS.crop)))


class _Pictures(Dataset):
    def __init__(self, paths: Sequence[pathlib.Path]) -> None:
        self._paths = paths

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, row: int) -> UInt8[np.ndarray, "h w 3"]:
        return pixels_of(self._paths[row])


def in_bfloat16(model: ResNet18) -> Network:
    return torch.autocast(DEVICE.type, torch.bfloat16)(model.forward)


def in_onnx_runtime(model: ResNet18, file: pathlib.Path) -> Network:
    import onnxruntime

    example = torch.zeros(2, _STEPS.crop, _STEPS.crop, 3, dtype=torch.uint8)
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    torch.onnx.export(model.eval(), (example,), file, dynamic_shapes=shapes, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(file, options)
    return lambda pixels: torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0])


def extractor(
    network: Network, paths: Sequence[pathlib.Path], batch_size: int, workers: int
) -> functools.partial[None]:
    """Returns a function that writes the pictures' features to the `.npy` file that it is given."""
    loader = DataLoader(
        _Pictures(paths),
        batch_size,
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context="spawn" if workers else None,  # JAX's threads forbid a fork.
    )
    return functools.partial(_extract, network, loader)


@torch.inference_mode()
def _extract(network: Network, loader: DataLoader, output: pathlib.Path) -> None:
    features = torch.cat([network(pixels.to(DEVICE)) for pixels in loader])
    np.save(output, features.float().cpu().numpy())
