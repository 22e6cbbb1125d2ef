"""A head that comes back empty in the middle of a question."""

import json

import pytest

from ranklaunch.submit import frames, ray_api, ray_jobs


class Head(ray_api.JobsApi):
    """It stands in for the connection, which breaks at one call."""

    def __init__(self, breaks_at):
        super().__init__("http://127.0.0.1:1")
        self.breaks_at, self.calls, self.has_code, self.job_status = breaks_at, 0, False, None

    def _call_once(self, method, path, body):
        self.calls += 1
        if self.calls == self.breaks_at:
            self.has_code, self.job_status = False, None
            raise ConnectionResetError
        if "/packages/" in path:
            self.has_code |= method == "PUT"
            return (200, b"") if self.has_code else (404, b"")
        if method == "POST":
            self.job_status = "SUCCEEDED" if self.has_code else "FAILED"
        job = {"status": self.job_status, "message": "", "logs": self.job_status}
        return (200, json.dumps(job).encode()) if self.job_status else (404, b"")


@pytest.mark.parametrize("breaks_at", range(2, 6))
def test_the_question_is_asked_again(monkeypatch, breaks_at):
    answer = {"expired": []}, b""
    monkeypatch.setattr(ray_api.time, "sleep", lambda _: None)
    monkeypatch.setattr(frames, "answer_in", lambda log: answer if log == "SUCCEEDED" else None)
    head = Head(breaks_at)
    assert (ray_jobs.ask(head, b"code", {"about": "files"}, {}), head.reattachments) == (answer, 1)
