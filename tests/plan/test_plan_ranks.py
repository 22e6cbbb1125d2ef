"""Cards, ranks, tables, placement and each rank's environment."""

import json
import subprocess
from dataclasses import replace

import pytest

from ranklaunch.errors import InputError, LaunchError
from ranklaunch.plan import binding, cards, environment, placement, platform, ranktable
from ranklaunch.spec.model import JobSpec
from ranklaunch.wire.cards import bare_card

ATTEMPT = environment.Attempt(1, [20000, 20001, 20002], run_id="job-1")


def job(**fields):
    return JobSpec.model_validate(fields if "recipe" in fields else {"run": "x", **fields})


def mounted(physical_ids, **facts):
    return [bare_card(logical, physical) | facts for logical, physical in enumerate(physical_ids)]


def node(number, found=(), entries=None, **changes):
    chosen = {str(card["logical"]): card for card in found if entries is None or card["logical"] in entries}
    addresses = {card["physical"]: f"192.0.2.{number}{card['physical']}" for card in found}
    place = (f"host{number}", f"198.51.100.{number}", len(chosen) or 2, range(8), {"PATH": "/bin"})
    return replace(binding.Node(*place, "/v/python", "/v", "/w", "/s", chosen, addresses), **changes)


def launches(spec, device, nodes, table=None, attempt=ATTEMPT):
    plan = binding.bind(spec, device, nodes, table)
    return [environment.rank_launch(spec, plan, rank, attempt).env for rank in plan.ranks]


def test_the_heartbeat_is_quickened_unless_the_job_is_large_or_the_user_has_set_it():
    def heartbeat(ranks, **env):
        first = launches(job(env=env), "cpu", [node(1, ranks=ranks)])[0]
        return first.get("MS_RETRY_INTERVAL_LOWER"), first.get("MS_RETRY_INTERVAL_UPPER")

    assert heartbeat(128) == ("1", "1")
    assert heartbeat(129) == (None, None)
    assert heartbeat(2, MS_RETRY_INTERVAL_LOWER="2") == ("2", None)


def table_of(*servers):
    """From (server id, physical ids in rank order)."""
    ranks = iter(range(99))
    return ranktable.make_table(
        [
            ranktable.Server(
                name, tuple(ranktable.Device(i, next(ranks), f"192.0.2.{name[-1]}{i}") for i in ids)
            )
            for name, ids in servers
        ]
    )


@pytest.mark.parametrize(
    ("found", "mask", "asked", "expected"),
    [
        (range(8), None, [], {"0": 0, "1": 1}),
        (range(4, 8), None, [], {"0": 4, "1": 5}),
        (range(4, 8), "3, 2", [], {"2": 6, "3": 7}),
        (range(4, 8), None, [3, 1], {"1": 5, "3": 7}),
        (range(16), "10,9,11", [], {"9": 9, "10": 10}),
        ([], "4,5,6,7", [6, 7], {"6": 6, "7": 7}),
        ([], None, [], {"0": 0, "1": 1}),
    ],
)
def test_mask_entries_and_physical_ids(found, mask, asked, expected):
    inventory = cards.inventory("h", "ascend", mounted(found), 4, mask)
    chosen = inventory.choose(2, inventory.asked_for(job(resources={"devices": asked or None}), None))
    assert [(entry, inventory.cards[entry]["physical"]) for entry in chosen] == list(expected.items())


def test_gpu_masks():
    found = [card | {"uuid": f"GPU-{card['logical']}abc"} for card in mounted(range(2))]
    masks = {"GPU-1a": ["1"], "MIG-x": ["MIG-x"], "": [], "-1": [], "1,7": ["1"]}
    assert {mask: list(cards.inventory("h", "gpu", found, 2, mask).cards) for mask in masks} == masks


def test_a_card_outside_the_mask_is_refused():
    with pytest.raises(LaunchError, match=r"card 0, but h offers 2, 3.*ASCEND_RT_VISIBLE_DEVICES=2,3"):
        cards.inventory("h", "ascend", mounted(range(4)), 4, "2,3").choose(1, ["0"])


def test_busy_and_claimed_cards():
    found = mounted(range(4))
    found[0]["holders"] = ["pid 7"]
    ascend, gpu = (cards.inventory("h", device, found, 4, None) for device in ("ascend", "gpu"))
    assert ascend.choose(2, claimed={"1": "run a"}) == ["2", "3"]
    assert ascend.choose(1, preferred=["3"]) == ["3"]
    with pytest.raises(LaunchError, match=r"wanted 3 .* available: 2; card 0 .* pid 7; card 1 .* run a"):
        ascend.choose(3, claimed={"1": "run a"})
    assert gpu.choose(3) == ["1", "2", "3"]
    assert list(gpu.warnings(gpu.choose(4))) == ["card 0 on h is also used by pid 7"]


def test_layout_rules():
    found = mounted(range(8), chip="910A")
    inventory = cards.inventory("h", "ascend", found, 8, "3,4,5")
    assert inventory.choose(2) == ["4", "5"]
    assert inventory.choose(2, several_nodes=True) == ["3", "4"]
    with pytest.raises(InputError, match="within 0-3"):
        binding.bind(job(), "ascend", [node(1, found, [3, 4])])


def test_ranks_are_consecutive_and_agree_with_the_table():
    nodes = [node(1, mounted(range(4, 8)), [1, 3]), node(2, mounted(range(2)))]
    names = ("RANK_ID", "LOCAL_RANK", "DEVICE_ID", "ASCEND_RT_VISIBLE_DEVICES")
    seen = [" ".join(env[name] for name in names) for env in launches(job(), "ascend", nodes)]
    assert seen == ["0 0 0 1,3", "1 1 1 1,3", "2 0 0 0,1", "3 1 1 0,1"]
    table = json.loads(binding.bind(job(), "ascend", nodes).table)
    assert (table["version"], table["server_count"]) == ("1.0", "2")
    assert [(s["server_id"], *d.values()) for s in table["server_list"] for d in s["device"]] == [
        ("198.51.100.1", "5", "192.0.2.15", "0"),
        ("198.51.100.1", "7", "192.0.2.17", "1"),
        ("198.51.100.2", "0", "192.0.2.20", "2"),
        ("198.51.100.2", "1", "192.0.2.21", "3"),
    ]


def test_super_pods():
    nodes = [
        node(n, mounted([0], super_pod_id=pod, super_device_id=str(n))) for n, pod in enumerate("001", 1)
    ]
    table = json.loads(binding.bind(job(), "ascend", nodes).table)
    assert table["version"] == "1.2"
    assert [server["device"][0]["super_device_id"] for server in table["server_list"]] == ["1", "2", "3"]
    assert {pod["super_pod_id"]: len(pod["server_list"]) for pod in table["super_pod_list"]} == {
        "0": 2,
        "1": 1,
    }


def test_only_one_server_of_a_later_generation_does_without_addresses():
    alone = node(1, mounted([4, 5], chip="910B3"), card_addresses={4: "192.0.2.4"})
    [server] = json.loads(binding.bind(job(), "ascend", [alone]).table)["server_list"]
    assert server["device"] == [{"device_id": "4", "rank_id": "0"}, {"device_id": "5", "rank_id": "1"}]
    for nodes in (
        [alone, node(2, mounted([4, 5]))],
        [replace(alone, env={"HCCL_INTRA_ROCE_ENABLE": "1"})],
        [node(1, mounted([4, 5], chip="910A"), card_addresses={4: "192.0.2.4"})],
    ):
        with pytest.raises(LaunchError, match=r"card 5 on host1 has no address.*hccn_tool -i 5"):
            binding.bind(job(), "ascend", nodes)
    assert "RANK_TABLE_FILE" not in launches(job(ascend={"rank_table": "none"}), "ascend", nodes)[0]


def test_a_users_table_decides_the_ranks():
    table = table_of(("other2", [5, 4]), ("host1", [0]))
    nodes = [node(1, mounted([0]), card_addresses={}), node(2, mounted([4, 5]))]
    assert placement.ranks_by_node(job(), table, 1) == [2, 1]
    assert binding.match_servers(table, nodes) == [1, 0]
    assert cards.inventory("h", "ascend", mounted([4, 5]), 2, None).asked_for(job(), table.servers[0]) == [
        "1",
        "0",
    ]
    plan = binding.bind(job(), "ascend", nodes[::-1], table)
    assert [(rank.node, rank.card, rank.device_id) for rank in plan.ranks] == [
        (0, 5, 1),
        (0, 4, 0),
        (1, 0, 0),
    ]
    assert plan.table == table.text()
    with pytest.raises(LaunchError, match="other2 of the rank table is none of the nodes"):
        binding.match_servers(table, [nodes[0], node(3, mounted([4, 5]))])
    with pytest.raises(InputError, match="the table decides"):
        placement.ranks_by_node(job(resources={"ranks_per_node": 2}), table, 1)


def test_no_cpu_of_an_atlas_800t_a2_idles():
    firsts = (144, 144, 96, 96, 0, 0, 48, 48)  # two cards name the same 24 cores
    found = [
        bare_card(card, card) | {"cpus": [*range(first, first + 24)]} for card, first in enumerate(firsts)
    ]
    inventory = cards.inventory("host", "ascend", found, 8, None)

    def shares(chosen):
        return cards.share_cpus(list(inventory.with_idle_cpus(chosen, range(192)).values()), range(192))

    assert shares(list("01234567")) == [
        tuple(range(at, at + 24)) for at in (144, 168, 96, 120, 0, 24, 48, 72)
    ]
    assert shares(list("45")) == shares(list("01234567"))[4:6]


def test_the_lab_form_is_refused_by_name():
    with pytest.raises(InputError, match=r'older "lab" form.*launch ranktable make'):
        ranktable.parse_table('{"deploy_mode": "lab", "status": "completed", "group_list": [{}]}', "it")


def test_cpu_shares():
    found = mounted(range(2), cpus=[0, 1, 2, 3]) + mounted([2], cpus=[4, 5, 6])
    assert cards.share_cpus(found, range(6)) == [(0, 1), (2, 3), (4, 5)]
    assert cards.share_cpus(found, range(3)) == [(0,), (1,), (2,)]
    assert cards.share_cpus(mounted(range(3)), range(2)) == [(), (), ()]
    for bound, expected in ((True, (4, 5, 6, 7)), (False, ())):
        plan = binding.bind(job(ascend={"bind_cpus": bound}), "ascend", [node(1, mounted([0, 1]))])
        assert plan.ranks[1].cpus == expected


COMMON = """RANK_ID=3 RANK_SIZE=4 DEVICE_ID=1 DEVICE_NUM=2 LOCAL_RANK=1 LAUNCH_ATTEMPT=1 PYTHONUNBUFFERED=1
    LAUNCH_OUTPUT_DIR=/s/outputs/rank-3 LAUNCH_CHANNEL=/s/attempt-1-rank-3 LAUNCH_KEEPS_CHECKPOINTS=0
    LAUNCH_RUN_ID=job-1 LAUNCH_CHECK_REPLICAS=1 PATH=/v:/bin PYTHONPATH=/s/lib"""
BY_DEVICE = {
    "cpu": "",
    "gpu": "CUDA_VISIBLE_DEVICES=2,3 CUDA_DEVICE_ORDER=PCI_BUS_ID",
    "ascend": "ASCEND_RT_VISIBLE_DEVICES=2,3 RANK_TABLE_FILE=/s/rank_table.json",
}
BY_FRAMEWORK = {
    "none": "",
    "mindspore": """MS_ROLE=MS_WORKER MS_NODE_ID=3 MS_WORKER_NUM=4 MS_SCHED_HOST=198.51.100.1
        MS_SCHED_PORT=20000 MS_TOPO_TIMEOUT=604800 MS_NODE_TIMEOUT=604800 MS_CPU_COMM_OP_TIMEOUT=604800
        MS_RETRY_INTERVAL_LOWER=1 MS_RETRY_INTERVAL_UPPER=1""",
    "paddle": """PADDLE_MASTER=198.51.100.1:20000 PADDLE_NNODES=2 PADDLE_GLOBAL_SIZE=4 PADDLE_TRAINERS_NUM=4
        PADDLE_GLOBAL_RANK=3 PADDLE_TRAINER_ID=3 PADDLE_LOCAL_SIZE=2 PADDLE_LOCAL_RANK=1 PADDLE_RANK_IN_NODE=1
        PADDLE_CURRENT_ENDPOINT=198.51.100.2:20002
        PADDLE_TRAINER_ENDPOINTS=198.51.100.1:20001,198.51.100.1:20002,198.51.100.2:20001,198.51.100.2:20002""",
}
PADDLE_BY_DEVICE = {
    "cpu": "PADDLE_DISTRI_BACKEND=gloo",
    "gpu": "FLAGS_selected_gpus=1",
    "ascend": "FLAGS_selected_npus=1 PADDLE_DISTRI_BACKEND=xccl PADDLE_XCCL_BACKEND=npu",
}
STALE = """OMPI_COMM_WORLD_RANK PMIX_RANK MS_ROLE MS_SCHED_HOST MS_NODE_ID MS_WORKER_NUM MS_SERVER_NUM RANK_ID
    MS_SIMULATION_LEVEL RANK_TABLE_FILE MINDSPORE_HCCL_CONFIG_PATH HELP_CLUSTER PADDLE_TRAINER_ID DEVICE_ID
    PADDLE_CURRENT_ENDPOINT FLAGS_selected_gpus LAUNCH_CHECKPOINT RAY_AUTH_TOKEN"""


@pytest.mark.parametrize("framework", BY_FRAMEWORK)
@pytest.mark.parametrize("device", BY_DEVICE)
def test_the_whole_environment_whatever_was_left_over(device, framework):
    inherited = dict.fromkeys(STALE.split(), "stale") | {"PATH": "/bin"}
    nodes = [node(n, [] if device == "cpu" else mounted(range(4)), [2, 3], env=inherited) for n in (1, 2)]
    parts = [COMMON, f"LAUNCH_DEVICE={device}", BY_DEVICE[device], BY_FRAMEWORK[framework]]
    parts += [PADDLE_BY_DEVICE[device]] if framework == "paddle" else []
    expected = dict(entry.split("=") for entry in " ".join(parts).split())
    assert launches(job(framework=framework), device, nodes)[3] == expected


def test_tuning_is_for_recipes_and_yields_to_the_user():
    env = launches(job(recipe="digits"), "cpu", [node(1)])[0]
    assert (env["ONEDNN_MAX_CPU_ISA"], env["OMP_NUM_THREADS"]) == ("AVX2", "4")
    spec = job(recipe="digits", env={"MS_NODE_TIMEOUT": "9"})
    env = launches(spec, "cpu", [node(1, env={"ONEDNN_MAX_CPU_ISA": "ALL"})])[0]
    assert (env["ONEDNN_MAX_CPU_ISA"], env["MS_NODE_TIMEOUT"]) == ("ALL", "9")


def test_what_setup_adds_to_a_search_path_stays():
    spec = job(env={"LD_LIBRARY_PATH": "/mine", "PYTHONPATH": "/mine", "GLOG_v": "2"})
    left = {"LD_LIBRARY_PATH": "/cann:/mine", "PYTHONPATH": "/mine:/cann", "GLOG_v": "3"}
    env = launches(spec, "cpu", [node(1, env=left)])[0]
    assert [env[name] for name in left] == ["/cann:/mine", "/s/lib:/mine:/cann", "2"]


def test_a_restart():
    attempt = environment.Attempt(2, [20000], 61000, {0: "/c"}, {0: "/c/a.ckpt"})
    spec = job(run=["x", "${checkpoint.dir}", "${checkpoint.file}"])
    plan = binding.bind(spec, "ascend", [node(1, mounted([0]))])
    launch = environment.rank_launch(spec, plan, plan.ranks[0], attempt)
    assert launch.argv == ["x", "/c", "/c/a.ckpt"]
    names = ("LAUNCH_ATTEMPT", "LAUNCH_CHECKPOINT", "HCCL_IF_BASE_PORT", "MS_SCHED_HOST")
    assert [launch.env[name] for name in names] == ["2", "/c", "61000", "127.0.0.1"]
    assert environment.rank_launch(spec, plan, plan.ranks[0], ATTEMPT).argv == ["x", "", ""]


def test_the_scheduler_never_runs_the_users_command():
    launch = environment.scheduler_launch(job(), binding.bind(job(), "cpu", [node(1)]), ATTEMPT)
    assert launch.argv == ["/v/python", "-m", "ranklaunch_worker.scheduler"]
    assert (launch.env["MS_ROLE"], launch.env["MS_WORKER_NUM"]) == ("MS_SCHED", "2")


def test_other_nodes_get_only_the_users_collective_settings():
    users = {"HOME": "/u", "HCCL_BUFFSIZE": "1", "HCCL_IF_IP": "192.0.2.1", "MS_ROLE": "x"}
    assert environment.base_environment(users, {"HOME": "/n"}, False) == {"HOME": "/n", "HCCL_BUFFSIZE": "1"}


@pytest.mark.parametrize(
    ("rank", "size", "parent"),
    [
        ("RANK_ID", "RANK_SIZE", "bash"),
        ("RANK", "WORLD_SIZE", "bash"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "bash"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "mpirun"),
    ],
)
def test_refusal_inside_another_launchers_rank(rank, size, parent):
    for harmless in ({rank: "0", size: "1"}, {size: "8"}):
        platform.refuse_inside_a_rank(harmless, [parent])
    with pytest.raises(InputError, match=f"unset {rank} {size}"):
        platform.refuse_inside_a_rank({rank: "0", size: "8"}, [parent])


def test_only_modelarts_table_is_believed():
    assert platform.platform_table({"RANK_TABLE_FILE": "/t"}) is None
    assert platform.platform_table({"RANK_TABLE_FILE": "/t", "MA_JOB_DIR": "/j"}) == "/t"


def offers(*resources):
    return [placement.Offer(f"id{n}", f"host{n}", f"198.51.100.{n}", has) for n, has in enumerate(resources)]


def test_auto_prefers_ascend_then_gpu():
    kinds = offers({"CPU": 2}, {"GPU": 1}, {"NPU": 1})
    assert [placement.choose_device(job(), kinds[:n], None)[0] for n in (1, 2, 3)] == ["cpu", "gpu", "ascend"]
    assert "resources.devices" in placement.choose_device(job(resources={"devices": [4]}), kinds[:1], None)[1]


def test_wanted_against_available():
    cluster = offers({"CPU": 2, "NPU": 8}, {"CPU": 2, "NPU": 4})
    wanted = placement.bundles(job(), "ascend", [8, 8], cluster, None)
    assert placement.placeable(wanted) == 1
    assert placement.shortfall(wanted, cluster) == (
        "wanted 2 node(s) with 8 NPU each; available: 2 node(s) (host0 has 8 NPU; host1 has 4 NPU)"
    )
    assert placement.placeable(placement.bundles(job(), "ascend", [4, 8], cluster, None)) == 2
    assert placement.placeable(placement.bundles(job(), "cpu", [8, 8], cluster, None)) == 2
    whole_cores = job(resources={"cpus_per_rank": 1})
    assert placement.placeable(placement.bundles(whole_cores, "cpu", [8], cluster, None)) == 0


def test_torch_ranks_get_torchruns_variables_and_on_ascend_no_table():
    nodes = [node(1, mounted([0, 1]), card_addresses={}), node(2, mounted([0, 1]), card_addresses={})]
    attempt = environment.Attempt(3, [20000], run_id="llm-1")
    env = launches(job(framework="torch", retry={"max": 5}), "ascend", nodes, attempt=attempt)[3]
    expected = {"RANK": 3, "LOCAL_RANK": 1, "GROUP_RANK": 1, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}
    expected |= {"MASTER_ADDR": "198.51.100.1", "MASTER_PORT": 20000, "OMP_NUM_THREADS": 1}
    expected |= {
        "TORCHELASTIC_RESTART_COUNT": 2,
        "TORCHELASTIC_MAX_RESTARTS": 5,
        "TORCHELASTIC_RUN_ID": "llm-1",
    }
    assert {name: env[name] for name in expected} == {name: str(value) for name, value in expected.items()}
    assert not {"RANK_TABLE_FILE", "MS_ROLE"} & env.keys()


@pytest.mark.parametrize("run", ["printf [%s] a\n", ["printf", "[%s]", "a"]])
@pytest.mark.parametrize(
    "more",
    [
        "--from ${checkpoint.dir} 'at ${checkpoint.step}'",
        ["--from", "${checkpoint.dir}", "at ${checkpoint.step}"],
    ],
)
def test_resume_args_are_added_only_with_a_checkpoint_and_keep_their_words(run, more):
    def printed(attempt):
        spec = job(run=run, resume_args=more, framework="none")
        plan = binding.bind(spec, "cpu", [node(1)])
        launch = environment.rank_launch(spec, plan, plan.ranks[0], attempt)
        return subprocess.check_output(launch.argv, env=launch.env, text=True)

    assert printed(ATTEMPT) == "[a]"
    assert printed(environment.Attempt(2, [], None, {0: "/my $x's"}, {}, 7)) == "[a][--from][/my $x's][at 7]"
