"""Jobs that go to a cluster, arrive there, and come back."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ranklaunch import files
from ranklaunch.api import jobs
from ranklaunch.api.targets import named_target
from ranklaunch.cluster.interface import Target
from ranklaunch.errors import InputError, LaunchError
from ranklaunch.spec import secrets
from ranklaunch.spec.loading import load_spec, moved_to, spec_as_yaml
from ranklaunch.spec.model import JobSpec
from ranklaunch.store import mirror, parts, stored_spec, workdir
from ranklaunch.store.durable import replace_file
from ranklaunch.store.mirror import mirror_url
from ranklaunch.store.objects import Location
from ranklaunch.store.paths import make_private
from ranklaunch.store.run import RunFolder
from ranklaunch.store.runs import runs_root
from ranklaunch.store.writer import RunWriter
from ranklaunch.submit import package
from ranklaunch.submit.copied import check_pulled
from ranklaunch.submit.handles import SubmittedRun
from ranklaunch.submit.kuberay import KubeRaySubmission
from ranklaunch.submit.mirrored import MirroredRun
from ranklaunch.submit.one_driver import refuse_live_mirror
from ranklaunch.submit.order import Order, Submission
from ranklaunch.submit.ray_jobs import RayJobsSubmission, RayRun
from ranklaunch.submit.slurm import SlurmRun, SlurmSubmission


def submission(
    spec: JobSpec, to: str, overrides: Sequence[str] = (), checks_stores: bool = True
) -> Submission:
    if spec.after or spec.queue:
        raise InputError(
            "after and queue are for runs on this machine. Remove them; the cluster has its queue."
        )
    order, nodes = Order.of(spec, overrides), jobs.nodes_to_ask_for(spec)
    if to not in ("slurm", "k8s"):
        return RayJobsSubmission(order, to)  # its head checks the stores, with its own credentials
    made = SlurmSubmission(order, nodes) if to == "slurm" else KubeRaySubmission(order, nodes)
    if checks_stores:
        jobs.check_stores(spec)
    return made


def job_to_resume(
    run: RunFolder,
    overrides: Sequence[str],
    tell: Callable[[str], None],
    address: str | None,
    hosts: str | Sequence[str] | None,
    hosts_python: str | None,
    start_over: bool = False,
) -> jobs.Job | None:
    """None for a run that resumes on its cluster, through `resubmit`."""
    if isinstance(run, MirroredRun):
        return _job_from_mirror(run, named_target(address, hosts, hosts_python), overrides, tell, start_over)
    if not isinstance(run, SubmittedRun):
        return jobs.resumed_job(run, named_target(address, hosts, hosts_python), overrides, start_over)
    if address or hosts or hosts_python:
        raise InputError("a submitted run resumes on its cluster. To move it, pull it and resume the copy.")
    return None


def resubmit(run: RunFolder, overrides: Sequence[str], start_over: bool = False) -> None:
    if isinstance(run, RayRun):
        run.resubmit(overrides, start_over)
        return
    assert isinstance(run, SlurmRun)
    spec = jobs.spec_to_resume(run, overrides, start_over)
    before = {
        path: path.read_text()
        for path in (run.spec_file, run.status_file, run.record_file, run.submission_file)
    }
    writer = RunWriter(run)
    writer.resume(stored_spec.text_of(spec), stored_spec.overrides_of(spec, overrides), start_over)
    writer.leave_to_another_driver()
    try:
        run.enqueue(run.script(spec, jobs.nodes_to_ask_for(spec), run.record()["id"]), spec)
    except LaunchError:
        for path, text in before.items():
            replace_file(path, text)
        raise


def pull(run: SubmittedRun, folder: Path, tell: Callable[[str], None]) -> RunFolder:
    copy = RunFolder(folder)
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} exists already. Name a new or empty folder.")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for warning in make_private(folder):
            tell(warning)
        try:
            run.pull(copy.path)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)  # half a run would look like a whole one
            raise
    except OSError as error:
        raise LaunchError(f"cannot write {folder}: {error.strerror}. Choose another place.") from None
    return copy


def _job_from_mirror(
    run: MirroredRun,
    target: Target | None,
    overrides: Sequence[str],
    tell: Callable[[str], None],
    start_over: bool,
) -> jobs.Job:
    refuse_live_mirror(Location(run.handle, os.environ), tell)
    folder = runs_root() / run.run_id
    if folder.exists():
        raise InputError(f"this run is already in {folder}. Resume that, or move it away to use the mirror.")
    copy = pull(run, folder, tell)
    try:
        RunWriter(copy).leave_to_another_driver()
        return jobs.resumed_job(copy, target or Target(), overrides, start_over)
    except LaunchError:
        shutil.rmtree(folder)
        raise


def delivered_spec(folder: Path) -> JobSpec:
    """Of the package that a Ray head has received."""
    stored = JobSpec.model_validate(json.loads((folder / package.ORDER_FILE).read_bytes())["spec"])
    return secrets.with_secrets_from(os.environ, stored)


def delivered_job(folder: Path, target: Target, tell: Callable[[str], None]) -> jobs.Job | RunFolder:
    """A job comes again after its head was lost. It then goes on; or, if it had ended, this is its folder."""
    order, spec = json.loads((folder / package.ORDER_FILE).read_bytes()), delivered_spec(folder)
    run = RunFolder(runs_root() / order["id"])
    if spec.storage and spec.node_losses and not run.is_run():
        _pull_if_begun(mirror_url(spec.storage, order["id"]), os.environ | spec.env, run, tell)
    if run.is_run():
        if run.status()["state"] != "lost":
            return run
        _unpack_workdir(folder, order["workdir_url"], spec, run)
        return dataclasses.replace(jobs.resumed_job(run, target), follows_a_lost_driver=True)
    text = spec_as_yaml(order["spec"])
    writer = RunWriter.create(spec.name, text, order["overrides"], None, order["id"])
    writer.record_start({}, {})
    _unpack_workdir(folder, order["workdir_url"], spec, run)
    writer.resume(moved_to(run.workdir_copy, text), [])
    spec = secrets.with_secrets_from(os.environ, load_spec(run.spec_file))
    writer.record_start(vars(target), workdir.code_of(spec))
    return jobs.Job(spec, writer, target, [])


def _unpack_workdir(folder: Path, url: str | None, spec: JobSpec, run: RunFolder) -> None:
    if url:
        location = Location(url, os.environ | spec.env)
        with location.explained("read"):
            location.fs.get_file(location.path, str(run.packed_workdir))
    elif (folder / package.WORKDIR_FILE).exists():
        shutil.copyfile(folder / package.WORKDIR_FILE, run.packed_workdir)
    is_new = not run.workdir_copy.is_dir()
    stored_spec.unpack_own_workdir(run)
    if is_new and (folder / package.PRIVATE_FILES).exists():
        files.unpack(folder / package.PRIVATE_FILES, run.workdir_copy)


def _pull_if_begun(url: str, env: Mapping[str, str], run: RunFolder, tell: Callable[[str], None]) -> None:
    location = Location(url, env)
    with location.explained("read"):
        if not location.fs.exists(f"{location.path}/{run.record_file.name}"):
            return
    refuse_live_mirror(location, tell)
    draft = RunFolder(run.path.with_name(f".incoming-{run.path.name}"))  # half a run would look whole
    draft.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    mirror.download(location, draft.path, parts.EVERYTHING)
    check_pulled(draft)
    RunWriter(draft).leave_to_another_driver()
    draft.path.rename(run.path)
