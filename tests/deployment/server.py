"""Runs the server of docs/exporting.md in a Python that has only the packages which it names."""

import importlib.metadata
import json
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile

import pytest

PAGE = pathlib.Path(__file__).parents[2] / "docs/exporting.md"
# The first image goes alone, since a file must take any batch size.
_CALLER = """
import importlib.util, sys
assert not importlib.util.find_spec("jax")
files, views = sys.argv[1:], about["preprocessing"]
inputs = {n: np.stack([pixels(file, n, **views[n]) for file in files]) for n in views}
outputs = [output.tolist() for output in session.run(None, inputs)]
print(json.dumps([about, [*predict(files[:1]), *predict(files[1:])], outputs]))
"""


def server_code():
    if not PAGE.exists():
        pytest.skip("the wheel has no docs")
    (code,) = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"))
    return code


def serve(model, images):
    """The metadata, the server's answers, and the model's outputs."""
    model = pathlib.Path(model)
    shutil.copy(images[0], model.with_name("photo.jpg"))
    with tempfile.TemporaryDirectory() as packages:
        for package in map(importlib.metadata.distribution, ("numpy", "onnxruntime", "pillow")):
            for name in {file.parts[0] for file in package.files} - {".."}:
                pathlib.Path(packages, name).symlink_to(package.locate_file(name))
        code = f"import sys; sys.path.append({packages!r})\n{server_code()}{_CALLER}"
        command = [sys.executable, "-I", "-S", "-c", code, *images]
        return json.loads(subprocess.check_output(command, cwd=model.parent).splitlines()[-1])


def assert_same(served, predicted, tolerance=1e-4):
    """Each decision is equal, and each probability near."""
    for found, wanted in zip(served, predicted, strict=True):
        if "predictions" in wanted:
            best = wanted["predictions"][0]
            cells = dict(zip(wanted["columns"], (best["attribute"], best["object"]), strict=True))
        else:
            best, cells = wanted["combination"], wanted["combination"]["values"]
        near = pytest.approx(best["probability"], abs=tolerance)
        assert found["combination"] == {"values": cells, "seen": best["seen"], "probability": near}
        for name, ranked in wanted["columns"].items():
            value = cells[name] if "predictions" in wanted else ranked[0]["value"]
            (entry,) = (entry for entry in ranked if entry["value"] == value)
            assert found["columns"][name] == pytest.approx(
                {"accepted": None} | entry, abs=tolerance
            )
        assert found["accepted"] == wanted.get("accepted")
        assert found["familiar"] == wanted.get("familiar", found["familiar"])
