"""A Hugging Face hub on loopback, with the routes that huggingface_hub downloads through, and their failures."""

import functools
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_accepted"


@functools.cache
def digest(content):
    return hashlib.sha256(content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # the files of each
        self.heads = {}  # each repository's newest commit
        self.tags = {}  # the commit of each
        self.gated = set()
        self.refusals = {}  # for a file, the status that its download gets
        self.drops = {}  # for a file, the bytes after which each of its next connections is dropped
        self.silent = False
        self.requests = []
        self.sent = []  # the name and the first byte of each download
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repository, files):
        commit = hashlib.sha1(f"{repository} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = dict(files)
        self.heads[repository] = commit
        return commit

    def downloaded(self):
        """The names of the files sent since the last call."""
        names = [name for name, _ in self.sent]
        self.sent.clear()
        return names

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client whose disk is full hangs up."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if hub.silent:
            hub.closing.wait()
            return None
        path = unquote(urlsplit(self.path).path)
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|revision|tree)/([^/]+)/?(.*))?", path)
        if not route or route[1] not in hub.heads:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        repository, kind, revision, name = route.groups()
        commit = hub.heads[repository] if revision in (None, "main") else hub.tags.get(revision, revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if kind == "tree":
            listing = [{"type": "file", "path": x, "size": len(files[x]), "oid": digest(files[x])} for x in files]
            return self.reply(200, body=json.dumps(listing).encode())
        if kind != "resolve":
            info = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, body=json.dumps(info).encode())
        authorization = self.headers["Authorization"]
        if repository in hub.gated and authorization != f"Bearer {TOKEN}":
            return self.reply(403 if authorization else 401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        return self.send_file(name, files[name], {"X-Repo-Commit": commit, "ETag": f'"{digest(files[name])}"'})

    do_HEAD = do_GET

    def send_file(self, name, content, headers):
        hub = self.server
        if self.command == "HEAD":
            return self.reply(200, headers, content)
        if name in hub.refusals:
            return self.reply(hub.refusals[name])
        start = int(re.search(r"\d+", self.headers["Range"] or "0")[0])
        hub.sent.append((name, start))
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        dropped_after = hub.drops[name].pop(0) if hub.drops.get(name) else None
        return self.reply(206 if start else 200, headers, content[start:], dropped_after)

    def reply(self, status, headers=None, body=b"", dropped_after=None):
        self.send_response(status)
        for key, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:dropped_after])
