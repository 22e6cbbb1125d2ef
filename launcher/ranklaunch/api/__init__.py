"""What the commands call to start, submit and resume runs."""

from ranklaunch.api.clusters import delivered_job, delivered_spec, job_from_mirror, pull, resubmit, submission
from ranklaunch.api.jobs import Job, check_stores, new_job, resumed_job, spec_to_resume, spec_warnings

__all__ = [
    "Job",
    "check_stores",
    "delivered_job",
    "delivered_spec",
    "job_from_mirror",
    "new_job",
    "pull",
    "resubmit",
    "resumed_job",
    "spec_to_resume",
    "spec_warnings",
    "submission",
]
