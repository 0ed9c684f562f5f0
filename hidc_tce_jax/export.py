"""Writes a model with its backbone, for use offline or without JAX.

Usage: hidc-tce export --workdir=RUN --output=FOLDER|FILE.onnx|FILE.stablehlo [FLAGS]

Example: hidc-tce export --workdir=run --output=model.onnx
"""

from absl import flags

from feature_extraction.common.command import run_command
from feature_extraction.common.errors import require
from hidc_tce_jax.word_flags import define_word_flags, given_words

_WORKDIR = flags.DEFINE_string("workdir", "", "A run folder, or a saved model.")
_OUTPUT = flags.DEFINE_string("output", "", "A new .onnx or .stablehlo file, or else a folder.")
_CANDIDATES = flags.DEFINE_string("candidates", None, "As in predict.")
_BIAS = flags.DEFINE_float("bias", None, "As in predict.")
_SHARE = flags.DEFINE_float("unseen_share", None, "As in predict.")
_SEED = flags.DEFINE_integer("seed", None, "One of the run's. Default: the best on validation.")
_WEIGHTS = flags.DEFINE_string("weights", "", "The backbone's, if they moved or are unrecorded.")
_REFIT = flags.DEFINE_bool("refit", True, "Use the run's model on every row, if it has one.")


def main() -> None:
    from hidc_tce_jax import export_model

    require({"--workdir=RUN": _WORKDIR.value, "--output=PATH": _OUTPUT.value})
    paths = export_model(
        _WORKDIR.value,
        _OUTPUT.value,
        candidates=_CANDIDATES.value,
        bias=_BIAS.value,
        unseen_share=_SHARE.value,
        seed=_SEED.value,
        weights=_WEIGHTS.value,
        refit=_REFIT.value,
        words=given_words(),
    )
    print(*paths, sep="\n")


if __name__ == "__main__":
    define_word_flags()
    run_command(main, accelerator="shared")
