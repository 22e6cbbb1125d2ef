"""What every kind of cluster is handed, and the one interface that they share."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from ranklaunch.spec import secrets
from ranklaunch.spec.model import JobSpec
from ranklaunch.store import known, provenance, stored_spec, workdir
from ranklaunch.store.mirror import mirror_url
from ranklaunch.store.writer import RunWriter, new_run_id
from ranklaunch.submit.handles import SubmittedRun


@dataclass(frozen=True)
class Order:
    spec: JobSpec
    run_id: str
    overrides: list[str]  # without secrets

    @classmethod
    def of(cls, spec: JobSpec, overrides: Sequence[str]) -> Order:
        return cls(spec, new_run_id(spec.name), stored_spec.overrides_of(spec, overrides))

    @property
    def secrets(self) -> dict[str, str]:
        """They travel apart from the spec, as variables of the driver."""
        return secrets.secrets_of(self.spec)

    @property
    def mirror(self) -> str | None:
        return self.spec.storage and mirror_url(self.spec.storage, self.run_id)

    @contextlib.contextmanager
    def remembered_in(self, run: SubmittedRun) -> Iterator[None]:
        """Make the run's folder here, and remove it again unless the block ends well."""
        text = stored_spec.text_of(self.spec)
        writer = RunWriter.create(self.spec.name, text, self.overrides, run.path, self.run_id)
        try:
            writer.record_start({}, workdir.code_of(self.spec))
            provenance.record(run, self.spec, run.last_start()["code"])
            known.remember(run)
            writer.leave_to_another_driver()
            run.remember(mirror=self.mirror if "://" in (self.mirror or "") else None)
            yield
        except BaseException:
            shutil.rmtree(run.path, ignore_errors=True)
            raise


class Submission(Protocol):
    def request(self) -> str:
        """The very text that `send` hands to the cluster, with any secret hidden."""

    def send(self) -> SubmittedRun:
        """Either the job is submitted, or nothing of it is left."""
