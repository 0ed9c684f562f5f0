"""The run folder's and the saved model's formats. Reading data needs the first, to keep a split."""

from feature_extraction.common.folders import FolderFormat

RUN_FORMAT = FolderFormat("run folder", "run.json", version=7)
MODEL_FORMAT = FolderFormat(
    "saved model", "model.json", version=4, written_first=r"weights-[0-9a-f]{8}\.safetensors"
)
