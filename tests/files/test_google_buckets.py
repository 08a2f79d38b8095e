"""`gs://`, against a mock on 127.0.0.1. Every URL names that endpoint and is anonymous."""

import json
import pickle
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

import xprof_frames as xf
from tests import spaces
from tests.store.test_store import small
from xprof_frames.files import locations
from xprof_frames.files.locations import Location

OBJECTS = {"logs/run/h0.xplane.pb": small(1), "logs/run/h1.xplane.pb": small(2)}


def described(name):
    return {"bucket": "public", "name": name, "size": str(len(OBJECTS[name])), "generation": "1"}


class Bucket(BaseHTTPRequestHandler):
    """The reading part of Google's JSON API, or else the server's `failure` for everything."""

    def do_GET(self):
        url = urlsplit(self.path)
        query, name = parse_qs(url.query), unquote(url.path.partition("/o/")[2])
        self.server.requests.append(self.headers)
        if self.server.failure:
            self.reply(self.server.failure, {"error": {"message": "not today"}})
        elif url.path.endswith("/o"):
            prefix = query.get("prefix", [""])[0]
            self.reply(200, {"items": [described(each) for each in OBJECTS if each.startswith(prefix)]})
        elif name not in OBJECTS:
            self.reply(404, {})
        else:
            self.reply(200, OBJECTS[name] if query.get("alt") == ["media"] else described(name))

    def reply(self, status, body):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    for name in ("CLOUD_STORAGE_EMULATOR_ENDPOINT", "CLOUD_STORAGE_TESTBENCH_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)  # these would override the endpoint
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as mock:
        mock.failure, mock.requests = None, []
        mock.url = f"gs://anonymous@public/logs?scheme=http&endpoint_override=127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.shutdown()


def test_a_public_bucket_needs_no_credentials(server, tmp_path):
    found = xf.read(server.url)
    assert spaces.rows(found.op_metrics(by="host"), "host", "time_ps") == [("h1", 2), ("h0", 1)]
    assert xf.convert(server.url, tmp_path)["status"].to_list() == ["converted"] * 2
    assert server.requests and not any(each["Authorization"] for each in server.requests)


@pytest.mark.parametrize(("option", "seconds"), [("", 10), ("&retry_limit_seconds=300", 300)])
def test_the_retry_limit_reaches_workers_and_can_be_chosen(option, seconds, server):
    filesystem = pickle.loads(pickle.dumps(Location.of(server.url + option))).filesystem
    _, (settings,) = filesystem.__reduce__()
    assert settings["retry_time_limit"] == timedelta(seconds=seconds)


def test_retries_end(server, monkeypatch):
    monkeypatch.setattr(locations, "_GOOGLE_RETRY_SECONDS", 1)
    server.failure = 503
    # Without a limit, the read outlasts this and ends with another error.
    guard = threading.Timer(60, setattr, [server, "failure", 400])
    guard.start()
    with pytest.raises(xf.FileError, match=r"gs://public/logs: .*UNAVAILABLE"):
        xf.read(server.url)
    guard.cancel()
    assert server.failure == 503


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_names_the_remedies(status, server):
    server.failure = status
    with pytest.raises(xf.FileError, match=r"gs://public/logs: credentials are missing.*gs://anonymous@"):
        xf.read(server.url)
