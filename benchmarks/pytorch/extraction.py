"""JPEGs to features as a careful PyTorch user would: workers decode, and the device normalises."""

import pathlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Float, UInt8
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.pytorch import DEVICE, autocast
from feature_extraction.common.cores import usable_cores
from feature_extraction.images import Preprocessing

Network = Callable[[Tensor], Tensor]
PAPERS_PREPROCESSING = Preprocessing()


class Normalize(nn.Module):
    mean: Float[Tensor, " 3"]
    std: Float[Tensor, " 3"]

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(preprocessing.mean))
        self.register_buffer("std", torch.tensor(preprocessing.std))

    def forward(self, pixels: UInt8[Tensor, "batch h w 3"]) -> Float[Tensor, "batch 3 h w"]:
        return ((pixels / 255 - self.mean) / self.std).permute(0, 3, 1, 2)


class _Pictures(Dataset):
    def __init__(self, paths: Sequence[pathlib.Path], preprocessing: Preprocessing) -> None:
        self._paths, self._preprocessing = paths, preprocessing

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, row: int) -> UInt8[np.ndarray, "h w 3"]:
        image = Image.open(self._paths[row]).convert("RGB")
        resize, crop = self._preprocessing.resize, self._preprocessing.crop
        if self._preprocessing.whole:
            return np.array(image.resize((crop, crop), Image.Resampling.BILINEAR))
        width, height = (int(resize * side / min(image.size)) for side in image.size)
        left, top = (round((side - crop) / 2) for side in (width, height))
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        return np.array(image.crop((left, top, left + crop, top + crop)))


def in_bfloat16(network: Network) -> Network:
    return autocast(True)(network)


def in_onnx_runtime(model: nn.Module, file: pathlib.Path) -> Network:
    import onnxruntime

    side = PAPERS_PREPROCESSING.crop
    example = torch.zeros(2, side, side, 3, dtype=torch.uint8)
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    torch.onnx.export(model.eval(), (example,), file, dynamic_shapes=shapes, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(file, options)
    return lambda pixels: torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0])


def make_loader(
    paths: Sequence[pathlib.Path],
    batch_size: int,
    workers: int,
    preprocessing: Preprocessing = PAPERS_PREPROCESSING,
    start_method: str = "spawn",  # Once JAX has started its threads, a fork is unsafe.
) -> DataLoader:
    return DataLoader(
        _Pictures(paths, preprocessing),
        batch_size,
        num_workers=workers,
        pin_memory=workers > 0 and DEVICE.type == "cuda",
        persistent_workers=workers > 0,
        multiprocessing_context=start_method if workers else None,
    )


@torch.inference_mode()
def extract(network: Network, loader: DataLoader, output: pathlib.Path) -> None:
    """Writes the pictures' features to a `.npy` file."""
    features = torch.cat([network(pixels.to(DEVICE, non_blocking=True)) for pixels in loader])
    np.save(output, features.float().cpu().numpy())
