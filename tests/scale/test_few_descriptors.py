"""A real job under a low limit of open files."""

import pytest


@pytest.mark.starts_ray
def test_a_job_runs_with_256_descriptors(project):
    project.prefix = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"]
    run = 'ulimit -Hn; echo result > "$LAUNCH_OUTPUT_DIR/file"'
    project.launch(project.spec(run=run, framework="none"), "--run-dir", "run")
    assert [project.output(rank, "run") for rank in (0, 1)] == ["256\n"] * 2
    assert (project.folder / "run/outputs/rank-1/file").read_text() == "result\n"
