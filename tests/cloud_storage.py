"""As much of Cloud Storage's JSON API as our three clients use, on loopback: gcsfs, TensorStore and ArrayRecord.

It follows the service's documentation of uploads, joins, listings, ranges and preconditions. It has no rename.
"""

import base64
import email
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

BUCKET = "bucket"
ZONAL_BUCKET = "zonal"  # It shows the same objects.


class CloudStorage(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.uploads, self.lock, self.generations = {}, {}, threading.Lock(), itertools.count(1)
        self.lose_reply_to = None  # The next upload of this name is stored, and answered with an error.
        self.forbidden = None  # A name that cannot be read.
        self.requests = []  # Each as its method and its decoded URL, such as "GET /storage/v1/b/bucket/o/run/a".
        # Called with each of those and the body, outside the lock. It may block, or return a status to fail with.
        self.interfere = lambda request, body: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        """Clients hang up on reads that they no longer need."""

    def environment(self):
        """Sends every client here, without credentials, so that none looks for a metadata server."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GCE_METADATA_HOST": self.url.removeprefix("http://"),
            "GCE_METADATA_ROOT": self.url.removeprefix("http://"),
            "NO_GCE_CHECK": "true",
            "FSSPEC_GCS": '{"token": "anon"}',
        }

    def put(self, name, content):
        self.objects[name] = content, next(self.generations)

    def upload(self, folder, name):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{name}/{path.relative_to(folder)}", path.read_bytes())

    def describe(self, name):
        content, generation = self.objects[name]
        checksum = base64.b64encode(google_crc32c.value(content).to_bytes(4)).decode()
        identity = {"kind": "storage#object", "bucket": BUCKET, "name": name, "generation": str(generation)}
        return identity | {"size": str(len(content)), "crc32c": checksum, "updated": "2020-01-01T00:00:00.000Z"}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.query = dict(parse_qsl(url.query))
        self.server.requests.append(request := f"{self.command} {unquote(self.path)}")
        if fault := self.server.interfere(request, body):
            status, content, *headers = fault, "the test's fault"
        else:
            with self.server.lock:
                status, content, *headers = self.route(url.path, body)
        if status >= 400:
            content = {"error": {"code": status, "message": content}}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(content)), ("Content-Type", "application/json"), *headers]:
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass

    def route(self, path, body):
        objects = self.server.objects
        found = re.fullmatch(rf"(/upload|/download)?/storage/v1/b/(?:{BUCKET}|{ZONAL_BUCKET})(/o)?/?(.*)", path)
        if not found:
            return 404, "no such bucket"
        if found[1] == "/upload":
            return self.upload(body)
        if not found[2] and found[3] == "storageLayout":
            return 200, {"locationType": "zone" if f"/b/{ZONAL_BUCKET}/" in path else "region"}
        if not found[3]:
            return (200, self.listing()) if found[2] else (200, {"kind": "storage#bucket", "name": BUCKET})
        name = unquote(found[3].removesuffix("/compose"))
        if name == self.server.forbidden:
            return 403, "forbidden"
        if name not in objects:
            return 404, "no such object"
        if self.query.get("ifGenerationMatch", str(objects[name][1])) != str(objects[name][1]):
            return 412, "conditionNotMet"
        if self.query.get("ifGenerationNotMatch") == str(objects[name][1]):
            return 304, b""
        if found[3].endswith("/compose"):
            return self.store(name, b"".join(objects[part["name"]][0] for part in json.loads(body)["sourceObjects"]))
        if self.command == "DELETE":
            del objects[name]
            return 204, b""
        return self.media(*objects[name]) if self.query.get("alt") == "media" else (200, self.server.describe(name))

    def media(self, content, generation):
        header = ("x-goog-generation", generation)
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, header
        first = int(span[1]) if span[1] else max(len(content) - int(span[2]), 0)
        part = content[first : int(span[2]) + 1 if span[1] and span[2] else None]
        if not part:
            return 416, "outside the object"
        return 206, part, header, ("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(content)}")

    def listing(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        for name in sorted(self.server.objects):
            if name.startswith(prefix) and self.query.get("startOffset", "") <= name < self.query.get("endOffset", "~"):
                folder, slash, _ = name[len(prefix) :].partition("/")
                if slash and "delimiter" in self.query:
                    folders.add(f"{prefix}{folder}/")
                else:
                    items.append(self.server.describe(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def upload(self, body):
        server, name = self.server, self.query.get("name")
        if "upload_id" in self.query:
            name, self.query, earlier = server.uploads[key := self.query["upload_id"]]
            server.uploads[key] = name, self.query, (body := earlier + body)
            if self.headers["Content-Range"].endswith("*"):
                return 308, b"", ("Range", f"bytes=0-{len(body) - 1}")
        elif self.query["uploadType"] == "resumable":
            server.uploads[key := str(len(server.uploads))] = name or json.loads(body)["name"], self.query, b""
            return 200, {}, ("Location", f"{server.url}/upload/storage/v1/b/{BUCKET}/o?upload_id={key}")
        elif self.query["uploadType"] == "multipart":
            boundary = email.message_from_string(f"Content-Type: {self.headers['Content-Type']}").get_boundary()
            _, about, content, _ = re.split(rb"(?:^|\n)--" + re.escape(boundary).encode(), body)
            name, body = json.loads(about.split(b"\n\n", 1)[1])["name"], content.split(b"\n\n", 1)[1]
        generation = str(server.objects.get(name, (b"", 0))[1])
        if self.query.get("ifGenerationMatch", generation) != generation:
            return 412, "conditionNotMet"
        return self.store(name, body)

    def store(self, name, body):
        server = self.server
        server.put(name, body)
        if name == server.lose_reply_to:
            server.lose_reply_to = None
            return 503, "try again"
        return 200, server.describe(name)
