"""A stand-in for OBS's parallel file system, which refuses what that refuses."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest

pytestmark = [pytest.mark.cluster, pytest.mark.in_process]  # the first for s3fs
PAGE = 1000


class Obs(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        url, objects = urlsplit(self.path), self.server.objects
        key, query = unquote(url.path).removeprefix("/bucket").lstrip("/"), parse_qs(url.query, True)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "delete" in query:
            assert "Content-MD5" not in self.headers
            self.refuse(400, "InvalidRequest", "Missing required header for this request: Content-MD5")
        elif any(name.lower().startswith("x-amz-checksum") for name in self.headers):
            self.refuse(400, "XAmzContentSHA256Mismatch", "it knows no such checksum")
        elif not key:
            self.answer(200, self.listing({name: values[0] for name, values in query.items()}))
        elif self.command == "PUT":
            objects[key] = body
            self.answer(200, b"", ETag=tag_of(body))
        elif self.command == "DELETE" and key.startswith(self.server.protected):
            self.refuse(403, "AccessDenied", "Access Denied")
        elif self.command == "DELETE":
            objects.pop(key, None)
            self.answer(204)
        elif (data := objects.get(key)) is None:
            self.refuse(404, "NoSuchKey", key)
        else:
            first, _, last = self.headers.get("Range", "=0-").partition("=")[2].partition("-")
            self.answer(200, data[int(first) : int(last) + 1 if last else None], ETag=tag_of(data))

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = handle_any

    def listing(self, query):
        """A second page can be had only with the first version's marker."""
        prefix, objects = query.get("prefix", ""), dict(self.server.objects)
        keys = sorted(key for key in objects if key.startswith(prefix) and key > query.get("marker", ""))
        page = keys[: min(PAGE, int(query.get("max-keys", PAGE)))]
        entries = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{len(objects[key])}</Size>"
            f"<ETag>{tag_of(objects[key])}</ETag></Contents>"
            for key in page
        )
        more = f"<IsTruncated>{str(page != keys).lower()}</IsTruncated><KeyCount>{len(page)}</KeyCount>"
        return f"<ListBucketResult>{more}{entries}</ListBucketResult>".encode()

    def refuse(self, status, code, message):
        self.answer(
            status, f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>".encode()
        )

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


def tag_of(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


class Server(ThreadingHTTPServer):
    request_queue_size = 256


@pytest.fixture
def obs(project):
    with Server(("127.0.0.1", 0), Obs) as server:
        server.objects, server.protected = {}, ()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        project.env |= {
            "OBS_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "not-a-real-secret",
            "AWS_EC2_METADATA_DISABLED": "true",
            "LAUNCH_CACHE_DIR": str(project.folder / "cache"),
        }
        yield server
        server.shutdown()


def mirrored_job(project, first="true", **fields):
    run = f"{first}; python stepper.py --steps 250 --every 25"
    return project.spec(
        "stepper.py", ranks=1, run=run, framework="none", storage="obs://bucket/runs", **fields
    )


def mirror_of(obs):
    """Its steps, and its status."""
    [status] = [json.loads(data) for key, data in obs.objects.items() if key.endswith("/status.json")]
    return sorted({int(key.split("/")[3]) for key in obs.objects if "/checkpoints/" in key}), status


def test_an_input_of_2500_files_is_staged_and_the_mirror_is_pruned(project, obs):
    obs.objects |= {f"data/{number % 7}/{number}.txt": b"%d\n" % number for number in range(2500)}
    obs.objects |= {"data/": b"", "data-2/other.txt": b"other\n"}
    spec = mirrored_job(
        project, "cat ${inputs.data}/*/* | sort -u | wc -l", inputs={"data": "obs://bucket/data"}
    )
    assert "WARNING" not in project.launch(spec).stderr
    assert project.output(0).startswith("2500\n")
    steps, status = mirror_of(obs)
    assert (steps, status["state"]) == ([225, 250], "succeeded")


def test_a_store_that_refuses_to_delete_still_gets_all_the_rest(project, obs):
    obs.protected = "runs/job"
    assert project.launch(mirrored_job(project)).stderr.count("cannot delete old checkpoints") == 1
    steps, status = mirror_of(obs)
    assert (len(steps) > 2, steps[-1], status["state"]) == (True, 250, "succeeded")
    assert any(b"left at step 250" in data for key, data in obs.objects.items() if "/logs/" in key)
