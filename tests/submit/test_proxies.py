"""Which of our requests pass a proxy. Every server is on loopback, and so is every made-up name."""

import http.server
import os
import socket
import threading

import pytest

from ranklaunch.errors import LaunchError
from ranklaunch.store.objects import Location, proxy_for
from ranklaunch.submit.ray_api import JobsApi

TOKEN, PASSWORD = "the-token", "pass-word"
VARIABLES = [case(f"{kind}_proxy") for kind in ("http", "https", "all") for case in (str.lower, str.upper)]


class Recorder(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.seen.append((self.command, self.path, self.headers["Authorization"]))
        body = b"" if self.command == "HEAD" else b'{"ray_version": "2"}'
        self.send_response(self.server.code)
        for name, value in {"Content-Length": len(body), **self.server.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_CONNECT = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    servers = []

    def start(code, **headers):
        server = http.server.HTTPServer(("127.0.0.1", 0), Recorder)
        server.code, server.headers, server.seen = code, headers, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(autouse=True)
def proxy(serve, monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **more: resolve("127.0.0.1", *rest, **more))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    server = serve(403)
    server.place = f"127.0.0.1:{server.server_port}"
    for name in VARIABLES:
        monkeypatch.setenv(name, f"http://me:{PASSWORD}@{server.place}")
    return server


def refusal(action):
    with pytest.raises(LaunchError) as raised:
        action()
    assert PASSWORD not in str(raised.value)
    return str(raised.value)


def in_store(endpoint):
    keys = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key", "AWS_REGION": "us-east-1"}
    return Location("s3://bucket/file", {"AWS_ENDPOINT_URL": endpoint, **keys})


@pytest.mark.parametrize(
    "host",
    [
        "127.0.0.1",
        "127.8.9.1",
        "127.1",
        "0.0.0.0",
        "[::1]",
        "[::ffff:127.0.0.1]",
        "LocalHost.",
        "a.localhost",
    ],
)
def test_loopback_has_no_proxy_however_it_is_written(host):
    assert proxy_for(f"https://{host}:8265") is None


@pytest.mark.parametrize("host", ["192.0.2.1", "[2001:db8::1]", "localhost.test", "127.0.0.1.test"])
def test_other_hosts_have_one(proxy, host):
    assert proxy_for(f"https://{host}:8265").endswith(proxy.place)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "head.test"])
@pytest.mark.parametrize("variable", VARIABLES)
def test_a_token_in_plain_http_goes_only_to_the_head(proxy, serve, monkeypatch, host, variable):
    for other in set(VARIABLES) - {variable}:
        monkeypatch.delenv(other)
    head = serve(200)
    JobsApi(f"http://{host}:{head.server_port}", TOKEN).check()
    assert (head.seen, proxy.seen) == ([("GET", "/api/version", f"Bearer {TOKEN}")], [])


@pytest.mark.parametrize(("host", "is_told"), [("head.test", True), ("localhost", False)])
def test_an_unreachable_head_says_that_the_proxy_was_not_tried(serve, host, is_told):
    message = refusal(JobsApi(f"http://{host}:{serve(503).server_port}", TOKEN).check)
    assert ("http_proxy is not used" in message) == is_told


def test_https_is_tunnelled_without_the_token_and_an_error_names_the_proxy(proxy):
    message = refusal(JobsApi("https://head.test:8265", TOKEN).check)
    assert proxy.seen == [("CONNECT", "head.test:8265", None)]
    assert f"the proxy {proxy.place}; to connect directly, add head.test to no_proxy" in message


@pytest.mark.parametrize("start", ["", "http:/"])
def test_the_password_of_an_oddly_written_proxy_is_not_shown(proxy, monkeypatch, start):
    monkeypatch.setenv("https_proxy", f"{start}me:{PASSWORD}@{proxy.place}")
    assert f"the proxy {proxy.place};" in refusal(JobsApi("https://head.test:8265", TOKEN).check)


@pytest.mark.parametrize("host", ["127.0.0.1", "head.test"])
def test_https_to_loopback_or_a_host_in_no_proxy_is_direct(proxy, serve, monkeypatch, host):
    monkeypatch.setenv("no_proxy", "head.test")
    message = refusal(JobsApi(f"https://{host}:{serve(200).server_port}", TOKEN).check)
    assert "SSL" in message  # it reached the head, which speaks plain http
    assert "proxy" not in message and not proxy.seen


@pytest.mark.parametrize("code", [301, 302, 307, 308])
def test_a_redirect_is_reported_and_not_followed(proxy, serve, code):
    other = serve(200)
    elsewhere = f"http://127.0.0.1:{other.server_port}/login"
    api = JobsApi(f"http://127.0.0.1:{serve(code, Location=elsewhere + '?state=1').server_port}", TOKEN)
    for action in (api.check, lambda: api.submit({"submission_id": "job"})):
        assert f"it redirects to {elsewhere}, " in refusal(action)
    assert other.seen == proxy.seen == []


def test_a_store_on_loopback_is_reached_directly(proxy, serve):
    store = serve(200)
    in_store(f"http://127.0.0.1:{store.server_port}").check_exists()
    assert (store.seen[0][:2], proxy.seen) == (("HEAD", "/bucket/file"), [])


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_another_store_is_reached_through_the_proxy_and_an_error_names_it(proxy, scheme):
    message = refusal(in_store(f"{scheme}://store.test:9000").check_exists)
    assert "store.test:9000" in proxy.seen[0][1]
    assert f"the proxy {proxy.place}; to connect directly, add store.test to no_proxy" in message
