import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranklaunch.errors import InputError
from ranklaunch.plan.ranktable import Device, Server, make_table, parse_table

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=40)
GONE = object()


def document(form):
    """A valid table with two cards on each server."""
    if form == "2.0":
        return {"version": "2.0", "rank_count": 2, "rank_list": [rank_2_0(0), rank_2_0(1)]}
    servers = [
        Server(
            name,
            tuple(
                Device(card, 2 * at + card, f"10.0.{at}.{card + 1}", str(2 * at + card)) for card in (0, 1)
            ),
            super_pod_id=pod,
        )
        for at, (name, pod) in enumerate([("a", "0"), ("b", "0"), ("c", "1")])
    ]
    return json.loads(make_table(servers, form).text())


def rank_2_0(rank):
    def level(layer, net_type, addr_type, addr, port):
        addresses = [{"addr_type": addr_type, "addr": addr, "ports": [port]}]
        return {"net_layer": layer, "net_instance_id": "n", "net_type": net_type, "rank_addr_list": addresses}

    own = level(0, "TOPO_FILE_DESC", "EID", f"{rank + 1:032x}", "0/1")
    host = level(1, "CLOS", "IPv4", "10.0.0.1", "d2h")
    return {"rank_id": rank, "local_id": rank, "device_id": rank, "level_list": [own, host]}


def parse(table, changes=None):
    """Parses after setting each JSON path in `changes`."""
    table = copy.deepcopy(table)
    for path, value in (changes or {}).items():
        steps = path.replace("[", ".").replace("]", "").split(".")
        *parents, last = [int(step) if step.isdigit() else step for step in steps]
        holder = table
        for step in parents:
            holder = holder[step]
        if value is GONE:
            del holder[last]
        else:
            holder[last] = value
    return parse_table(json.dumps(table), "t.json")


def problems(table, changes):
    with pytest.raises(InputError) as error:
        parse(table, changes)
    return str(error.value)


CARD = "server_list[1].device[0]"
INSTANCE = "group_list[0].instance_list[1]"
ADDRESS = "rank_list[1].level_list[0].rank_addr_list[0]"


@pytest.mark.parametrize(
    ("form", "path", "value", "message"),
    [
        ("1.0", f"{CARD}.rank_id", "0", "duplicate rank 0, also at server_list[0].device[0]"),
        ("1.0", f"{CARD}.rank_id", "9", "rank 9 leaves a gap: no device has rank 2"),
        ("1.0", f"{CARD}.rank_id", 2, 'must be a string, not 2. Write "2"'),
        ("1.0", f"{CARD}.rank_id", "-1", 'cannot be "-1"'),
        ("1.0", f"{CARD}.rank_id", GONE, "is missing"),
        ("1.0", f"{CARD}.device_ip", "10.0.0.1", "duplicate address 10.0.0.1"),
        ("1.0", f"{CARD}.device_ip", "fd00::1", "is IPv6, but"),
        ("1.0", f"{CARD}.device_ip", "10.0.x.1", '"10.0.x.1" is not a usable IP address'),
        ("1.0", f"{CARD}.device_ip", "0.0.0.0", '"0.0.0.0" is not a usable IP address'),
        ("1.0", f"{CARD}.device_ip", "", "no address"),
        ("1.0", f"{CARD}.device_port", "70000", 'cannot be "70000"'),
        ("1.0", "server_list[1].device[1].device_id", "0", "duplicate device id 0"),
        ("1.0", "server_list[1].server_id", "a", "duplicate server id a"),
        ("1.0", "server_list[1].server_id", "x" * 65, "has 65 characters"),
        ("1.0", "server_list[2].device", [], "is empty"),
        ("1.0", "server_count", "2", "says 2, but server_list has 3"),
        ("1.0", "status", "done", '"done" is not known'),
        ("1.0", "version", "1.1", '"1.1" is not known'),
        ("1.0", "version", GONE, "is missing"),
        ("1.2", f"{CARD}.super_device_id", "0", "duplicate super device id 0"),
        ("1.2", f"{CARD}.super_device_id", GONE, "is missing"),
        ("1.2", f"{CARD}.device_ip", GONE, "no address"),
        ("1.2", "super_pod_list[1].super_pod_id", "0", "duplicate super pod id 0"),
        ("group_list", "group_count", "2", "says 2"),
        ("group_list", "group_list[0].instance_count", "2", "says 2"),
        ("group_list", "group_list[0].device_count", "2", "says 2, but the group has 6"),
        ("group_list", f"{INSTANCE}.pod_name", "worker-0", "duplicate pod name"),
        ("group_list", f"{INSTANCE}.devices[0].device_ip", "10.0.0.1", "duplicate address"),
        ("2.0", "rank_count", 3, "says 3"),
        ("2.0", "rank_count", "2", "must be an integer"),
        ("2.0", "rank_list[1].rank_id", 0, "duplicate rank 0"),
        ("2.0", "rank_list[1].rank_id", True, "cannot be true"),
        ("2.0", "rank_list[1].level_list[0].net_type", "CLOS", '"CLOS" is not known'),
        ("2.0", f"{ADDRESS}.addr", "10.0.0.1", '"10.0.0.1" is not an EID'),
        ("2.0", f"{ADDRESS}.addr", f"{1:032x}", "duplicate address"),
    ],
)
def test_one_mistake_gives_one_problem_at_its_place(form, path, value, message):
    assert problems(document(form), {path: value}).startswith(f"t.json: {path}: {message}")


def test_every_problem_is_listed():
    text = problems(document("1.0"), {"server_count": 3, f"{CARD}.rank_id": "0", f"{CARD}.device_ip": "x"})
    assert text.startswith("t.json: 3 problems\n")


def test_interleaved_ranks():
    text = problems(document("1.0"), {f"{CARD}.rank_id": "1", "server_list[0].device[1].rank_id": "2"})
    assert "server_list[0].device: the ranks 0, 2 are interleaved" in text


def test_super_pod_membership():
    first, second = "super_pod_list[0].server_list[1].server_id", "super_pod_list[1].server_list[0].server_id"
    table = document("1.2")
    assert "are apart" in problems(table, {first: "c", second: "b"})
    assert '"z" is not in server_list' in problems(table, {second: "z"})
    assert "duplicate server a" in problems(table, {second: "a"})
    assert '"c" is in no super pod' in problems(table, {"super_pod_list[1]": GONE})
    assert parse(table, {"server_list[2].device[0].super_device_id": "0"}).servers[2].super_pod_id == "1"


def test_one_server_or_one_super_pod_needs_no_addresses():
    assert make_table([Server("a", (Device(0, 0), Device(1, 1)))]).rank_count == 2
    pod = [Server(name, (Device(0, rank),), super_pod_id="7") for rank, name in enumerate("ab")]
    assert make_table(pod, "1.2").rank_count == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "the file is empty"),
        ('{"url": "a//b#c",\n "status": "completed" // ready\n}', "line 2: JSON has no comments"),
        ('{/* one\ntwo */\n"a": [1,\n]}', "line 3: JSON allows no comma"),
        ('{"status": "completed",\n"status": "initializing"}', 'line 2: duplicate key "status"'),
        ("{\n'status': 1}", "line 2, column 1: .* plain double quotes"),
        ('{"status": ', "ends too early"),
        ("[]", "one JSON object"),
        ("```json\n{}\n```", "Markdown fence"),
        ('{"name": "job"}', "not a rank table"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_text_that_is_no_table(text, message):
    with pytest.raises(InputError, match=message):
        parse_table(text, "t.json")


@pytest.mark.parametrize("rest", [{}, {"group_count": "0", "group_list": None}, {"server_list": []}])
def test_an_initializing_table_may_be_empty(rest):
    table = parse({"status": "initializing", **rest})
    assert (table.ready, table.servers, table.rank_count) == (False, (), 0)
    with pytest.raises(InputError, match="initializing"):
        table.for_ranks()


def test_ranks_get_a_clean_table_with_unknown_keys_kept():
    extra = {"cluster_list": [{"n": 1}], "server_list[0].pod_ip": "10.1.0.1", f"{CARD}.numa_id": " "}
    slips = {
        "status": GONE,
        "Status": " Completed",
        f"{CARD}.rank_id": "02 ",
        "server_list[0].server_id": " a",
    }
    clean, sloppy = parse(document("1.0"), extra), parse(document("1.0"), {**extra, **slips})
    assert json.loads(sloppy.for_ranks()) == json.loads(clean.for_ranks())
    assert json.loads(sloppy.for_ranks())["cluster_list"] == [{"n": 1}]
    assert sloppy.servers[0].names == ("10.1.0.1",)
    assert sloppy.remarks and not clean.remarks


def test_servers_and_devices_come_in_rank_order():
    table = document("1.0")
    expected = parse(table).servers
    table["server_list"].reverse()
    table["server_list"][0]["device"].reverse()
    assert parse(table).servers == expected


def group(*pods):
    instances = [
        {
            "pod_name": pod,
            "server_id": server,
            "devices": [{"device_id": f"{n}", "device_ip": f"10.0.0.{n + 1}"}],
        }
        for n, (pod, server) in enumerate(pods)
    ]
    count = str(len(pods))
    no_cards = {"instance_count": "1", "device_count": "0", "instance_list": None}
    workers = {"instance_count": count, "device_count": count, "instance_list": instances}
    return parse({"status": "completed", "group_count": "2", "group_list": [no_cards, workers]})


def test_group_list_is_sorted_by_pod_index_and_merged_by_server():
    table = group(("job-10", "a"), ("job-9", "b"), ("job-2", "a"))
    assert table.servers[0].names == ("job-2", "job-10")
    converted = parse_table(table.for_ranks(), "converted")
    assert converted.form == "1.0"
    assert [
        (server.server_id, device.device_id, device.rank)
        for server in converted.servers
        for device in server.devices
    ] == [("a", 2, 0), ("a", 0, 1), ("b", 1, 2)]


def test_pods_without_an_index_keep_their_order():
    assert [server.server_id for server in group(("p-x41", "a"), ("p-y1", "b")).servers] == ["a", "b"]


def test_version_2_0_has_ranks_but_no_servers():
    table = parse(document("2.0"))
    assert (table.form, table.ready, table.rank_count, table.servers) == ("2.0", True, 2, ())


@pytest.mark.parametrize("form", ["1.0", "1.2", "group_list"])
def test_make_takes_placeholders_but_checks_the_structure(form):
    def make(second):
        return make_table([Server("a", (Device(0, 0, "<card 0>"), second))], form)

    assert "<card 1>" in make(Device(1, 1, "<card 1>")).for_ranks()
    for wrong in (Device(1, 1, "<card 0>"), Device(0, 1, "x"), Device(1, 0, "x"), Device(1, 2, "x")):
        with pytest.raises(InputError):
            make(wrong)
    with pytest.raises(InputError):
        make_table([], form)


@st.composite
def clusters(draw):
    address = draw(st.sampled_from(["10.0.0.{}", "fd00::{}"]))
    servers, rank = [], 0
    for at, cards in enumerate(
        draw(st.lists(st.sets(st.integers(0, 15), min_size=1), min_size=1, max_size=4))
    ):
        ranks = enumerate(draw(st.permutations(sorted(cards))), rank)
        devices = tuple(Device(card, own, address.format(own + 1), str(own)) for own, card in ranks)
        servers.append(Server(f"node{at}", devices, (f"172.16.0.{at + 1}",), str(at // 2)))
        rank += len(devices)
    return servers


@SEEDED
@given(clusters(), st.sampled_from(["1.0", "1.2", "group_list"]))
def test_make_then_parse_gives_the_same_table(servers, form):
    def essence(servers):
        return [(s.server_id, d.device_id, d.rank, d.address) for s in servers for d in s.devices]

    table = make_table(servers[::-1], form)
    assert parse_table(table.text(), "made") == table
    assert essence(parse_table(table.for_ranks(), "made").servers) == essence(servers)
    assert "pod_ip" not in table.text()
    if form == "1.2":
        assert list(table.servers) == servers


def paths(value, path=""):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        below = f"{path}.{key}".lstrip(".")
        yield below
        yield from paths(value[key], below)


@pytest.mark.parametrize("form", ["1.0", "1.2", "group_list", "2.0"])
@SEEDED
@given(data=st.data())
def test_any_damage_is_refused_with_a_message_or_is_harmless(form, data):
    table = document(form)
    path = data.draw(st.sampled_from(list(paths(table))))
    value = data.draw(st.sampled_from([GONE, None, True, -1, 1.5, "", "x", "0", "9" * 5000, [], [0], {}]))
    try:
        damaged = parse(table, {path: value})
    except InputError:
        return
    assert parse_table(damaged.for_ranks(), "again").rank_count == damaged.rank_count
