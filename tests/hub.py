"""A stand-in for the Hugging Face hub, on 127.0.0.1. All its models have the same files."""

import hashlib
import http.server


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.downloads = {}, []
        self.refusal = None  # A status and an error code, with which every request is answered.

    def commit(self, files):
        """Makes these files `main`, and gives the commit's hash."""
        name = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[name] = self.commits["main"] = name, files
        return name


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        if self.server.refusal:
            status, code = self.server.refusal
            self.content = b""
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()
            return
        revision, filename = self.path.split("/")[-2:]
        commit, files = self.server.commits.get(revision, (None, {}))
        self.content = files.get(filename, b"")
        self.send_response(200 if filename in files else 404)
        if filename not in files:
            self.send_header("X-Error-Code", "EntryNotFound" if commit else "RevisionNotFound")
        if commit:
            self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", str(len(self.content)))
        self.send_header("ETag", f'"{hashlib.sha1(self.content).hexdigest()}"')
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if self.content:
            self.server.downloads.append(self.path)
        self.wfile.write(self.content)

    def log_message(self, *_):
        pass
