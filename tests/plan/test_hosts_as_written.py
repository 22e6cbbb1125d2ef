"""--hosts in all its forms, and the variables by which a platform names its nodes."""

import contextlib
import random
import threading

import pytest

from harness import free_port, wait_until
from ranklaunch.api.targets import fitted_to, named_target
from ranklaunch.cluster import joining
from ranklaunch.errors import InputError
from ranklaunch.plan import hosts, platform
from ranklaunch.spec.model import JobSpec


@pytest.mark.parametrize(
    ("text", "names", "slots"),
    [
        ("a, user@b", ["a", "user@b"], []),
        ("a:8,b:8", ["a", "b"], [8, 8]),
        ("node[08-10],n[1,3]-ib:4", ["node08", "node09", "node10", "n1-ib", "n3-ib"], [4, 4]),
        ("r[1-2]n[1-2]", ["r1n1", "r1n2", "r2n1", "r2n2"], []),
        ("10.0.0.[1-2],fe80::1:8", ["10.0.0.1", "10.0.0.2", "fe80::1:8"], []),
    ],
)
def test_a_list(text, names, slots):
    assert hosts.of_list(text) == (names, slots)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "cannot read"),
        ("a,,b", "cannot read"),
        ("-oProxyCommand=x", "cannot read"),
        ("a b", "cannot read"),
        ("a:0", "cannot read"),
        ("a:x", "cannot read"),
        ("n[1-3", "cannot read"),
        ("n[3-1]", "no range"),
        ("a,a", "twice"),
        ("a:22", "ssh configuration"),
        ("n[1-999999999]-[1-999999999]", "from 1 to"),
        ("missing/hostfile", "missing/hostfile"),
    ],
)
def test_a_list_that_cannot_be_read(text, words):
    with pytest.raises(InputError, match=words):
        named_target(None, text, None)


@pytest.mark.parametrize(
    "text",
    [
        b"a slots=2\nb slots=2\n",
        b"\xef\xbb\xbf# ours\r\na\tSLOTS = 2  # first\r\n\r\nb max_slots=4 slots=2",
        b"a:2\nb:2\n",
        b"a\na\nb\nb\n",
    ],
)
def test_a_hostfile_gives_the_nodes_and_their_ranks(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hostfile").write_bytes(text)
    target = named_target(None, "hostfile", None)
    assert (target.hosts, fitted_to(target, JobSpec(run="x")).resources.ranks_per_node) == (["a", "b"], 2)


def test_a_spec_may_ask_for_fewer_ranks_than_slots_but_not_for_more():
    target = named_target(None, "a:4,b:8", None)
    assert fitted_to(target, JobSpec(resources={"ranks_per_node": 2})).resources.ranks_per_node == 2
    for resources, words in (({"ranks_per_node": 8}, "4 slot"), ({}, "from 4 to 8")):
        with pytest.raises(InputError, match=words):
            fitted_to(target, JobSpec(resources=resources))


def test_any_text_gives_plain_names_or_a_refusal():
    generator = random.Random(1)
    pieces = [*"ab1,:[]-@ \n#", "slots=", "08", "[1-3]", "\u0663"]
    for _ in range(20_000):
        text = "".join(generator.choices(pieces, k=generator.randrange(8)))
        for read in (hosts.of_list, hosts.of_file):
            with contextlib.suppress(InputError):
                assert all(name[0] != "-" and not {*name} & {*" ,[]\n"} for name in read(text, "it").names)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"VC_WORKER_HOSTS": "a,b"}, "VC_TASK_INDEX must be"),
        ({"VC_WORKER_HOSTS": "a,b", "VC_TASK_INDEX": "2"}, "VC_TASK_INDEX must be"),
        ({"LAUNCH_NODES": "n[1-2]", "LAUNCH_NODE_RANK": "1"}, "needs LAUNCH_JOIN_TOKEN"),
    ],
)
def test_a_platforms_variables_that_do_not_fit(env, words):
    with pytest.raises(InputError, match=words):
        platform.peers(env)


def test_a_platforms_single_node_is_a_local_run():
    assert platform.peers({"VC_WORKER_HOSTS": "a", "VC_TASK_INDEX": "0"}) is None


@pytest.mark.parametrize("has_token", [True, False])
def test_a_node_heeds_only_its_own_jobs_first_node(has_token):
    job = platform.Peers(["127.0.0.1", "127.0.0.1"], 1, free_port(), b"key", has_token)
    told, codes = [], []
    follower = threading.Thread(target=lambda: codes.append(joining.follow(job, told.append)), daemon=True)
    follower.start()
    joining.dismiss(job._replace(key=b"another"), 3)
    wait_until(lambda: "refused" in told[-1], "it has said so")
    joining.dismiss(job, 4)
    follower.join()
    assert codes == [4]
