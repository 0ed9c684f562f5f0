"""Writes a model with its backbone, for use offline or without JAX.

Usage: hidc-tce export --workdir=RUN --output=FOLDER|FILE.onnx|FILE.stablehlo [FLAGS]

Example: hidc-tce export --workdir=run --precision=0.95 --output=model.onnx
"""

from absl import flags

from feature_extraction.common.command import run_command
from feature_extraction.common.errors import require
from hidc_tce_jax.model_flags import BIAS, LOADING, WORDS, define_flags, given_words, values_of

FLAGS = flags.FLAGS
flags.DEFINE_string("output", "", "A new .onnx or .stablehlo file, or else a folder.")


def main() -> None:
    from hidc_tce_jax import export_model

    require({"--workdir=RUN": FLAGS.workdir, "--output=PATH": FLAGS.output})
    options = values_of(*LOADING, *BIAS, "precision")
    print(*export_model(FLAGS.workdir, FLAGS.output, words=given_words(), **options), sep="\n")


if __name__ == "__main__":
    define_flags("workdir", *LOADING, *BIAS, "precision", *WORDS)
    run_command(main, accelerator="shared")
