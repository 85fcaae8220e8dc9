"""A small stand-in for the hub, on loopback."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@dataclass
class Repo:
    commits: dict = field(default_factory=dict)  # commit -> {name: bytes}
    branches: dict = field(default_factory=dict)
    token: str | None = None  # makes it gated
    private: bool = False  # with a token: hidden, not gated


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.requests = []  # (method, file name or "listing")
        self.listing_status = 200  # a mirror refuses to list
        self.plain_errors = False  # a mirror gives no X-Error-Code
        self.listed_commit = None  # a listing that lags behind the branch
        self.commit_status = 200  # a mirror gives files by branch alone
        self.broken_files = set()
        self.silent = False  # accept requests, and never answer
        self.stalled_file = None  # send half of it, then wait for `resume`
        self.stalled, self.resume = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repo_id, files, branch="main", **options):
        """Add a commit that holds `files`, a dict or a folder, and return its hash."""
        if not isinstance(files, dict):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        repo = self.repos.setdefault(repo_id, Repo(**options))
        commit = hashlib.sha1(f"{repo_id} {len(repo.commits)}".encode()).hexdigest()
        repo.commits[commit], repo.branches[branch] = files, commit
        return commit

    @property
    def downloads(self):
        return [name for method, name in self.requests if method == "GET" and name != "listing"]

    def stop(self):
        self.resume.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # some tests kill their client


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if listing := re.fullmatch("/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?", path):
            repo_id, revision, name = listing[1], listing[2] or "main", "listing"
        elif download := re.fullmatch("/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            repo_id, revision, name = map(unquote, download.groups())
        else:
            return self.fail(404)
        hub.requests.append((self.command, name))
        if hub.silent:
            return hub.resume.wait()
        if listing and hub.listing_status != 200:
            return self.fail(hub.listing_status)
        repo = hub.repos.get(repo_id)
        is_allowed = repo and (not repo.token or self.headers["Authorization"] == f"Bearer {repo.token}")
        if not repo or (repo.private and not is_allowed):
            return self.fail(404 if hub.plain_errors else 401, "RepoNotFound")
        commit = repo.branches.get(unquote(revision), revision)
        if listing:
            commit = hub.listed_commit or commit
        elif revision in repo.commits and hub.commit_status != 200:
            return self.fail(hub.commit_status)
        if commit not in repo.commits:
            return self.fail(404, "RevisionNotFound")
        files = repo.commits[commit]
        if listing:
            info = {"id": repo_id, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.send(200, {}, json.dumps(info).encode())
        if not is_allowed:
            return self.fail(401, "GatedRepo")
        if name in hub.broken_files:
            return self.fail(501)
        if name not in files:
            return self.fail(404, "EntryNotFound")
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(files[name]).hexdigest()}"'}
        return self.send(200, headers, files[name], stall=name == hub.stalled_file)

    do_HEAD = do_GET

    def fail(self, status, code=None):
        self.send(status, {"X-Error-Code": code} if code and not self.server.plain_errors else {}, b"")

    def send(self, status, headers, body, stall=False):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            if stall:
                self.server.stalled.set()
                self.server.resume.wait()
            self.wfile.write(body[len(body) // 2 :])
