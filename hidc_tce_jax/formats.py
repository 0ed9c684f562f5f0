"""The run folder's format. Reading data needs it too, to keep an earlier run's split."""

from feature_extraction.common.folders import FolderFormat

RUN_FORMAT = FolderFormat("run folder", "run.json", version=5)
