"""Downloads a benchmark, prepares it with tensorflow-datasets, and prints its data.root.

Usage: hidc-tce prepare mit_states|ut_zappos|cgqa [FLAGS]

Example: hidc-tce prepare ut_zappos --split=old
"""

from absl import flags

from feature_extraction.common.command import run_command
from feature_extraction.common.errors import InputError

_SPLIT = flags.DEFINE_enum("split", "natural", ["natural", "old"], "The split to prepare.")
_DATA_DIR = flags.DEFINE_string("data_dir", "", "Else $TFDS_DATA_DIR or ~/tensorflow_datasets.")
_MIRROR = flags.DEFINE_string("mirror", "", "A URL or folder with the archives, by their names.")
_IMAGES = flags.DEFINE_string("images_archive", "", "A URL or file for the images.")
_SPLITS = flags.DEFINE_string("split_archive", "", "A URL or file for the split.")


def main(names: list[str]) -> None:
    from hidc_tce_jax.data.download.downloads import BENCHMARKS, Sources
    from hidc_tce_jax.data.download.preparation import prepare_benchmark

    if len(names) != 1:
        raise InputError(f"Name one benchmark: {', '.join(BENCHMARKS)}.")
    sources = Sources(_MIRROR.value, _IMAGES.value, _SPLITS.value)
    print(prepare_benchmark(names[0], _SPLIT.value, _DATA_DIR.value, sources))


if __name__ == "__main__":
    run_command(main, takes_arguments=True, accelerator="none")
