"""scripts/accept, on the CPU."""

import json
import sys

import pytest

from harness import ROOT


@pytest.mark.slow
def test_the_acceptance_run_ends_in_one_report_without_secrets(project):
    project.command = [sys.executable, str(ROOT / "scripts/accept.py")]
    secrets = {"HF_TOKEN": "hf_s3cr3t0123456789", "HCCL_AUTH_TOKEN": "s3cr3t-of-hccl-01", "PET": "s3cr3t"}
    setup = "export MS_NOTE=with-$HF_TOKEN HCCL_BUFFSIZE=300"
    done = project.launch("--set", f"setup={setup}", env=secrets)
    assert "passed  doctor\npassed  digits\npassed  killed rank\n" in done.stdout
    text = (project.folder / "ranklaunch-report.json").read_text()
    report = json.loads(text)
    [node] = report["nodes"].values()
    assert "s3cr3t" not in text
    assert (node["environment"]["HCCL_BUFFSIZE"], node["software"]["framework"]["name"]) == (
        "300",
        "MindSpore",
    )
    assert [rank["environment"]["RANK_ID"] for rank in report["ranks"]] == ["0", "1"]
    assert (report["checks"][-1]["topic"], report["acceptance"]["killed rank"]["verdict"]) == (
        "all-reduce",
        "exact",
    )
