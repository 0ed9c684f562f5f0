"""ResNet-18 (He et al., 2016) for inference: each batch norm is folded into its convolution."""

import jax
from flax import nnx
from jaxtyping import Array, Float

# The pooled output of each stage, by its name in a feature store.
OUTPUT_SIZES = {"stage1": 64, "stage2": 128, "stage3": 256, "features": 512}


def _convolution(inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    # "SAME" pads a strided convolution on one side only, which PyTorch's weights do not expect.
    return nnx.Conv(inputs, outputs, (size, size), stride, padding=size // 2, rngs=rngs)


class BasicBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        stride = 1 if inputs == outputs else 2
        self.conv1 = _convolution(inputs, outputs, 3, stride, rngs)
        self.conv2 = _convolution(outputs, outputs, 3, 1, rngs)
        self.downsample = _convolution(inputs, outputs, 1, stride, rngs) if stride > 1 else None

    def __call__(self, x: Float[Array, "batch h w c"]) -> Float[Array, "batch h2 w2 c2"]:
        shortcut = x if self.downsample is None else self.downsample(x)
        return jax.nn.relu(shortcut + self.conv2(jax.nn.relu(self.conv1(x))))


class ResNet18(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        widths = list(OUTPUT_SIZES.values())
        self.conv1 = _convolution(3, widths[0], 7, 2, rngs)
        self.stages = nnx.List(
            nnx.List([BasicBlock(inputs, width, rngs), BasicBlock(width, width, rngs)])
            for inputs, width in zip([widths[0], *widths[:-1]], widths, strict=True)
        )

    def __call__(self, images: Float[Array, "batch h w 3"]) -> dict[str, Float[Array, "batch _"]]:
        x = nnx.max_pool(self.conv1(images), (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        x = jax.nn.relu(x)  # The same as before the pooling, on a quarter of the values.
        pooled = {}
        for name, stage in zip(OUTPUT_SIZES, self.stages, strict=True):
            for block in stage:
                x = block(x)
            pooled[name] = x.mean(axis=(1, 2))
        return pooled
