"""What ranks really receive on a real Ray with made-up cards."""

import json
import os

import pytest

from harness import RayNode

HCCN_CONF = "".join(f"address_{card}=192.0.2.{10 + card}\n" for card in range(8))
MASK = "ASCEND_RT_VISIBLE_DEVICES"


@pytest.fixture(scope="module")
def eight_npus():
    with RayNode('--resources={"NPU": 8}') as node:
        yield node


def card_job(project, ranks, **fields):
    project.write("hccn.conf", HCCN_CONF)
    fields = {"framework": "none", "ascend": {"hccn_conf": "hccn.conf"}, **fields}
    return project.spec("show_environment.py", ranks=ranks, run="python show_environment.py", **fields)


def received(project, ranks, *run):
    return [json.loads(project.output(rank, *run).splitlines()[0]) for rank in range(ranks)]


def assert_ascend_cards(seen, cards):
    for rank, one in enumerate(seen):
        ids = [one["env"][name] for name in ("RANK_ID", "DEVICE_ID", "LOCAL_RANK", "RANK_SIZE", "DEVICE_NUM")]
        assert ids == [str(rank)] * 3 + [str(len(cards))] * 2
        assert one["env"][MASK] == ",".join(map(str, cards))
        assert (one["table"]["version"], one["table"]["server_count"]) == ("1.0", "1")
        assert one["table"]["server_list"][0]["device"] == [
            {"device_id": str(card), "device_ip": f"192.0.2.{10 + card}", "rank_id": str(index)}
            for index, card in enumerate(cards)
        ]


def test_ascend_is_chosen_and_ranks_get_ids_mask_and_table(project, eight_npus):
    done = project.launch(card_job(project, 4), "--address", eight_npus.address, env=eight_npus.client_env)
    assert "device: ascend (HCCL)" in done.stderr
    seen = received(project, 4)
    assert_ascend_cards(seen, [0, 1, 2, 3])
    assert "RAY_AUTH_TOKEN" not in seen[0]["env"]


def test_the_mask_of_the_node_is_kept_to(project):
    with RayNode('--resources={"NPU": 4}', env={MASK: "4,5,6,7"}) as ray:
        project.launch(card_job(project, 4), env=ray.client_env | {"RAY_ADDRESS": ray.address})
    assert_ascend_cards(received(project, 4), [4, 5, 6, 7])


def test_gpus_get_a_mask_and_no_table(project):
    with RayNode("--num-gpus=4") as ray:
        stale = {"RANK_TABLE_FILE": "/stale.json"}
        done = project.launch(card_job(project, 2), "--address", ray.address, env=ray.client_env | stale)
    assert "device: gpu (NCCL)" in done.stderr
    for rank, one in enumerate(received(project, 2)):
        assert (one["env"]["CUDA_VISIBLE_DEVICES"], one["env"]["DEVICE_ID"]) == ("0,1", str(rank))
        assert "RANK_TABLE_FILE" not in one["env"]


def test_cpu_ranks_get_the_users_environment_without_stale_cluster_variables(project):
    stale = {"RANK_TABLE_FILE": "/stale.json", "OMPI_COMM_WORLD_RANK": "5", "MS_ROLE": "MS_SCHED"}
    spec = card_job(project, 3, env={"ANSWER": "no"})
    project.launch(spec, env=stale | {"HOME": str(project.folder)})
    for rank, one in enumerate(received(project, 3)):
        assert not set(stale) & set(one["env"])
        assert one["nice"] == os.nice(0)
        assert [one["env"][name] for name in ("RANK_ID", "ANSWER", "HOME")] == [
            str(rank),
            "no",
            str(project.folder),
        ]


def test_two_jobs_never_share_a_card_or_a_port(project, eight_npus):
    where = ("--address", eight_npus.address)
    project.env |= eight_npus.client_env
    project.write("hold", "")
    spec = card_job(project, 2)
    jobs = [project.start(spec, *where, "--run-dir", "a", "--set", "resources.devices=[2,3]")]
    project.await_steps(run="a")
    jobs.append(project.start(spec, *where, "--run-dir", "b"))
    project.await_steps(run="b")
    refused = project.launch(spec, *where, "--set", "resources.devices=[3,7]", code=1)
    (project.folder / "hold").unlink()
    for job in jobs:
        project.finish(job)

    assert "card 3 is held by another launch job" in refused.stderr
    first, second = received(project, 2, "a"), received(project, 2, "b")
    assert_ascend_cards(first, [2, 3])
    assert not {"2", "3"} & set(second[0]["env"][MASK].split(","))
    assert abs(int(first[0]["env"]["HCCL_IF_BASE_PORT"]) - int(second[0]["env"]["HCCL_IF_BASE_PORT"])) >= 32


def test_a_card_that_another_process_holds_is_named_before_the_start(project):
    report = """\
| NPU   Name    | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|
| Chip          | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |
| 0     910B3   | OK            | 85.0        36                0    / 0             |
| 0             | 0000:C1:00.0  | 0           0    / 0          3000 / 65536         |
| 1     910B3   | OK            | 85.0        36                0    / 0             |
| 0             | 0000:C2:00.0  | 0           0    / 0          30000/ 65536         |
| NPU     Chip  | Process id    | Process name             | Process memory(MB)      |
| 1       0     | 4242          | python                   | 27000                   |
"""
    project.write("bin/npu-smi", f"#!/bin/sh\n[ $# = 1 ] && cat <<'END'\n{report}END\n").chmod(0o755)
    done = project.launch(
        card_job(project, 2), env={"PATH": f"{project.folder}/bin:{project.env['PATH']}"}, code=1
    )
    assert "card 1 is held by pid 4242 (python)" in done.stderr
    assert project.status()["ranks"] == []


def test_a_card_without_an_address_is_named(project, eight_npus):
    spec = card_job(project, 2)
    project.write("hccn.conf", "address_0=192.0.2.10\n")
    needs_them = ("--set", "env.HCCL_INTRA_ROCE_ENABLE=1")
    done = project.launch(
        spec, *needs_them, "--address", eight_npus.address, env=eight_npus.client_env, code=1
    )
    assert "card 1 on " in done.stderr
    assert "hccn_tool -i 1" in done.stderr


def test_a_gang_that_can_never_fit_fails_with_wanted_against_available(project, eight_npus):
    done = project.launch(
        card_job(project, 16), "--address", eight_npus.address, env=eight_npus.client_env, code=1
    )
    assert "wanted 1 node(s) with 16 NPU each" in done.stderr
    assert "has 8 NPU" in done.stderr


def test_a_table_decides_the_ranks_once_it_is_completed(project, eight_npus):
    devices = [
        {"device_id": str(card), "device_ip": "", "rank_id": str(rank)} for rank, card in enumerate([6, 5])
    ]
    table = {"status": "completed", "version": "1.0", "server_count": "1"}
    table["server_list"] = [{"server_id": "any", "device": devices}]
    project.write("table.json", '{"status": "initializing"}')
    spec = card_job(project, None, ascend={"rank_table": "table.json"})
    job = project.start(spec, "--address", eight_npus.address, "--run-dir", "run", env=eight_npus.client_env)
    project.await_status(lambda _: "still initializing" in job.console.read_text())
    project.write("table.json", json.dumps(table))
    project.finish(job)
    seen = received(project, 2, "run")
    assert [(one["env"][MASK], one["env"]["DEVICE_ID"], one["table"]) for one in seen] == [
        ("5,6", "1", table),
        ("5,6", "0", table),
    ]


def test_a_wrong_address_or_token_is_one_clear_message(project, eight_npus):
    spec = card_job(project, 1)
    assert "nothing answers at 127.0.0.1:1" in project.launch(spec, "--address", "127.0.0.1:1", code=1).stderr
    env = eight_npus.client_env | {"RAY_AUTH_TOKEN": "wrong"}
    done = project.launch(spec, "--address", eight_npus.address, env=env, code=1)
    assert "RAY_AUTH_TOKEN" in done.stderr
    assert "Traceback" not in done.stderr
