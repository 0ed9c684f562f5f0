"""Stores a backbone's features for a folder of images. Run it again to resume or to update.

Usage: hidc-tce extract --images=DIR --output=STORE [FLAGS]

Example: hidc-tce extract --images=photos --output=store --weights=facebook/dinov2-small
"""

from absl import flags

from feature_extraction.common.command import run_command
from feature_extraction.common.errors import require

_IMAGES = flags.DEFINE_string("images", "", "The folder of images; subfolders are searched.")
_OUTPUT = flags.DEFINE_string("output", "", "The feature store to make, resume or update.")
_WEIGHTS = flags.DEFINE_string(
    "weights",
    "",
    "A ResNet, ViT, DINOv2, CLIP or SigLIP: a hub name, file or folder. Default: the papers'.",
)
_VIEW = flags.DEFINE_string("view", "", "crop or whole. Default: the backbone's own.")
_RESOLUTION = flags.DEFINE_integer("resolution", 0, "In pixels. Default: the backbone's own.")
_FLIP = flags.DEFINE_bool("flip", False, "Average each picture's features with its mirror image's.")
_POOLINGS = flags.DEFINE_list("poolings", [], "Besides the mean: std, grid or covariance.")
_DRAFT = flags.DEFINE_bool("draft", False, "Decode large JPEGs faster, at a smaller size.")
_PROFILES = flags.DEFINE_string(
    "colour_profiles", "auto", "apply or ignore. A new store applies them, and the papers do not."
)
_DTYPE = flags.DEFINE_string(
    "dtype", "float32", "float32, bfloat16, or auto: bfloat16 on an accelerator that has it."
)
_BATCH_SIZE = flags.DEFINE_integer("batch_size", None, "Default: chosen for the device.")


def main() -> None:
    from feature_extraction.common import hosts
    from feature_extraction.extract import extract_features
    from feature_extraction.weights import PAPERS_WEIGHTS

    job = hosts.everyone()
    with job.in_step():
        require({"--images=DIR": _IMAGES.value, "--output=STORE": _OUTPUT.value})
    extract_features(
        _IMAGES.value,
        _OUTPUT.value,
        weights=_WEIGHTS.value or PAPERS_WEIGHTS,
        batch_size=_BATCH_SIZE.value,
        across_hosts=True,
        view=_VIEW.value,
        resolution=_RESOLUTION.value,
        flip=_FLIP.value,
        poolings=_POOLINGS.value,
        draft=_DRAFT.value,
        colour_profiles=_PROFILES.value,
        dtype=_DTYPE.value,
    )
    if job.is_first:
        print(_OUTPUT.value)


if __name__ == "__main__":
    run_command(main, across_hosts=True)
