"""A loopback stand-in for the hosts of models: a repository of LFS pointers, mirrors, the batch API and a catalog."""

import contextlib
import hashlib
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from modeld.settings import load_settings

FOLDER = "selfdrive/modeld/models"
LFS_JSON = "application/vnd.git-lfs+json"
TIMEOUT_S = 60


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server.hub
        _, place, name = self.path.split("/", 2)
        fault = hub.note(place, name, self.headers.get("Range"))
        data = hub.documents.get(self.path) if place in ("raw", "catalog") else hub.objects.get(name)
        with contextlib.suppress(ConnectionError):
            if isinstance(fault, int):
                self._head(fault, {"Content-Length": 0})
            elif data is None or (place == "signed" and self.headers["X-Token"] != name[:8]):
                self._head(404, {"Content-Length": 0})
            elif fault == "redirect":
                self._head(302, {"Location": f"/moved/{name}"})
                self._flood()
            elif fault == "login page":
                self._head(200, {"Content-Type": "text/html"})
                self.wfile.write(b"<html>Accept the terms</html>")
            else:
                self._file(data, fault)

    def do_POST(self):
        hub, asked = self.server.hub, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        (wanted,) = asked["objects"]
        fault = hub.note("batch", oid := wanted["oid"], None)
        lawful = self.headers["Accept"] == self.headers["Content-Type"] == LFS_JSON and asked["operation"] == "download"
        if fault or not lawful or self.path != "/lfs/objects/batch":
            self._head(fault or 406, {"Content-Length": 0})
            return
        answer = {"error": {"code": 404, "message": "Object does not exist"}}
        if len(hub.objects.get(oid, b"")) == wanted["size"]:
            answer = {"actions": {"download": {"href": f"{hub.url}/signed/{oid}", "header": {"X-Token": oid[:8]}}}}
        self._head(200, {"Content-Type": LFS_JSON})
        self.wfile.write(json.dumps({"transfer": "basic", "objects": [wanted | answer]}).encode())

    def do_CONNECT(self):
        """As a proxy, it wants a password."""
        self._head(407, {"Content-Length": 0})

    def _file(self, data, fault):
        if fault == "wrong bytes":
            data = data[::-1]
        span = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "")) if fault != "no ranges" else None
        body = data[int(span[1]) :] if span else data
        headers = {} if fault == "endless" else {"Content-Length": len(body)}
        if span:
            headers["Content-Range"] = f"bytes {span[1]}-{len(data) - 1}/{len(data)}"
        self._head(206 if span else 200, headers)
        self.wfile.write(body[: len(body) // 2] if fault in ("cut", "stall", "trickle") else body)
        if fault == "stall":
            self.server.hub.released.wait(TIMEOUT_S)
        while fault == "trickle" and not self.server.hub.released.wait(0.02):
            self.wfile.write(body[len(body) // 2 :][:1])
        if fault == "endless":
            self._flood()

    def _flood(self):
        while not self.server.hub.released.is_set():
            self.wfile.write(bytes(1 << 16))

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()


class Hub(contextlib.AbstractContextManager):
    """`faults[place]` holds what the next requests there meet, and `always[place]` what all after them do.

    The places are raw, catalog, first and second (the mirrors), batch and signed.
    """

    def __init__(self, folder, tls=None):
        self.objects, self.documents, self.requests = {}, {}, []
        self.faults, self.always, self.released = defaultdict(list), {}, threading.Event()
        self._models, self._bundles = [], []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub, self.url = self, f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.home, self.catalog = folder / "home", folder / "catalog.toml"
        self.documents["/catalog/models.json"] = b'{"bundles": []}'
        self.environment = {
            "MODELD_HOME": str(self.home),
            "PARAMS_ROOT": str(folder / "params"),
            "MODELD_CATALOG": str(self.catalog),
            "MODELD_BUNDLE_CATALOG": f"{self.url}/catalog/models.json",
            "MODELD_REPOSITORIES": f"{self.url}/raw/{{ref}}/{{path}}",
            "MODELD_MIRRORS": f"{self.url}/first/{{sha256}} {self.url}/second/{{sha256}}",
            "MODELD_LFS_SERVERS": f"{self.url}/lfs",
            "MODELD_DEVICE": "cpu",
        }

    def settings(self, **flags):
        return load_settings(flags, self.environment)

    def note(self, place, name, span):
        self.requests.append((place, name, span))
        return self.faults[place].pop(0) if self.faults[place] else self.always.get(place)

    def asked(self, *places):
        return [request for request in self.requests if request[0] in places]

    def take_down(self, status=503):
        self.always = dict.fromkeys(("raw", "catalog", "first", "second", "batch"), status)

    def commit(self, ref, files, folder=FOLDER):
        for name, data in files.items():
            self.objects[sha256(data)] = data
            pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256(data)}\nsize {len(data)}\n"
            plain = name.endswith("chunkmanifest") or not data
            self.documents[f"/raw/{ref}/{folder}/{name}"] = data if plain else pointer.encode()

    def add_model(self, name, files, *, pinned=True, sized=True, more=""):
        """To the catalog that takes the built-in one's place. The first is its default."""
        self.commit(f"v-{name}", files)
        text = f'[[models]]\nid = "{name}"\nref = "v-{name}"\nfolder = "{FOLDER}"\n{more}\n'
        for file, data in files.items():
            text += f'[[models.files]]\nname = "{file}"\n'
            text += f'sha256 = "{sha256(data)}"\n' * pinned + f"size = {len(data)}\n" * (pinned and sized)
        self._models.append((name, text))
        head = f'format = 1\ndefault = "{self._models[0][0]}"\n'
        self.catalog.write_text(head + "".join(text for _, text in self._models))

    def add_bundle(self, name, files, folder=FOLDER, **fields):
        """To sunnypilot's catalog. Returns its ref."""
        self.commit(ref := sha256(name.encode())[:40], files, folder)
        pickle = {"file_name": "../../../escaped.pkl", "download_uri": {"url": f"{self.url}/pickle/it", "sha256": ""}}
        bundle = {"short_name": name, "display_name": f"The {name} model", "ref": ref, "index": len(self._bundles)}
        bundle |= {"generation": "10", "minimum_selector_version": "20", "runner": "tinygrad", "is_20hz": True}
        bundle |= {"overrides": {"folder": "Tests", "lat": ".1", "long": ".3"}}
        self._bundles.append(bundle | {"models": [{"type": "chunked", "artifact": pickle}]} | fields)
        self.documents["/catalog/models.json"] = json.dumps({"tinygrad_ref": "0", "bundles": self._bundles}).encode()
        return ref

    def blob(self, data):
        return self.home / "store" / "blobs" / sha256(data)

    def partial(self, data):
        return self.home / "store" / "partial" / sha256(data)

    def __exit__(self, *_):
        self.released.set()
        self._server.shutdown()
        self._server.server_close()


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
