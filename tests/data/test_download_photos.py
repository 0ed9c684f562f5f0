"""Photos are downloaded from a server of the test's own, which fails in the usual ways."""

import collections
import http.server
import io
import json
import threading

import pytest
import urllib3
from PIL import Image

from hidc_tce_jax.data.download import photos
from hidc_tce_jax.data.listing import Row

from ..support import run


def picture(path):
    Image.frombytes("L", (len(path), 1), path.encode()).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


class Shop(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked[self.path] += 1
        is_first = self.server.asked[self.path] == 1
        if "mute" in self.path:
            return
        content = b"<html>Log in</html>" if "login" in self.path else picture(self.path)
        status = 404 if "gone" in self.path else 503 if "busy" in self.path and is_first else 200
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[:20] if "cut" in self.path and is_first else content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def shop(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(urllib3.Retry, "sleep", lambda *arguments: None)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Shop) as server:
        server.asked, server.url = collections.Counter(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_each_link_gets_its_own_file_inside_the_folder_and_only_when_asked(shop, tmp_path):
    good = ["/1/a.png", "/2/a.png", "/1/A.png", "/get?id=1", "/get?id=2", "/busy.png", "/cut.png"]
    good += [
        "/..%2F..%2Fout.png",
        "/%2Fout%00%5C..%5C.png",
        "/caf%C3%A9%20x.png?v=3",
        "/" + "n" * 300,
    ]
    paths, folder = [*good, "/gone.png", "/login.png"], tmp_path / "deep" / "photos"
    lines = [f"{shop.url}{path},{'ab'[n % 2]}" for n, path in enumerate(paths)]
    (tmp_path / "t.csv").write_text("\n".join(["image,kind", *lines]))
    command = "hidc_tce_jax.dataset", tmp_path / "t.csv", "--columns=kind"
    assert "add --download" in run(*command, f"--images={folder}", status=1)[1]
    assert "--download needs a local folder" in run(*command, "--download", status=1)[1]
    assert not shop.asked

    log = run(*command, f"--images={folder}", "--download", status=1)[1]
    assert all(text in log for text in ("13/13", "gone.png answers 404", "login.png is not an"))
    files = [path for path in (tmp_path / "deep").rglob("*") if path != folder]
    assert {path.parent for path in files} == {folder}
    assert sorted(path.read_bytes() for path in files) == sorted(map(picture, good))

    (folder / photos.file_name(shop.url + good[0])).unlink()
    shop.asked.clear()
    for flags in (["--download"], []):
        out, _ = run(*command, f"--images={folder}", "--skip_bad_rows", "--json", *flags)
        assert json.loads(out)["images"] == len(good)
    assert shop.asked == dict.fromkeys([good[0], "/gone.png", "/login.png"], 1)


def test_a_server_that_is_down_or_sends_too_much_is_given_up(shop, tmp_path, monkeypatch):
    monkeypatch.setattr(photos, "_MOST_BYTES", 10)
    links = [f"{shop.url}/{name}.png" for name in ("large", *(f"mute{n}" for n in range(60)))]
    failures = photos.download_photos([Row(link, ()) for link in links], str(tmp_path / "photos"))
    assert list(failures) == links
    assert "larger than the limit" in failures[links[0]]
    assert "cannot be reached" in failures[links[1]]
    assert "was not tried" in failures[links[-1]]
    assert len(shop.asked) < 30
    assert not list((tmp_path / "photos").iterdir())
