"""Spares, exclusion, the check between pairs, and growing back."""

import asyncio
import itertools
import json

import pytest
from test_driver import cut_its_link, kill_its_agent, of_kind, training

from ranklaunch.control.bad_nodes import bad_among_pairs, rounds_of_pairs
from ranklaunch.views import summary
from simulation import made_up

ECC = "CUDA error: uncorrectable ECC error encountered"
WITH_A_SPARE = {"nodes": 2, "ranks_per_node": 2, "spare_nodes": 1}


def failing_where(is_struck, error="bad luck", first=lambda rank: None, steps=12):
    """The ranks that are struck raise at step 7."""

    async def program(rank):
        for step in range(rank.saved_step() + 1, steps + 1):
            await rank.step(step)
            if step == 7 and is_struck(rank):
                first(rank)
                raise RuntimeError(error)
            if rank.number == 0 and step % 5 == 0:
                rank.save(step)

    return program


def on(*hosts):
    return lambda rank: rank.node.offer.host in hosts


def hosts_of(status):
    return [row["host"][-1] for row in status["ranks"][::2]]


def excluded(status):
    return {node["host"]: node["reason"] for node in status["excluded_nodes"]}


def assemblies(run):
    return sum(event["text"].startswith("reserved") for event in of_kind(run, "note"))


def test_a_node_that_is_the_cause_twice_gives_its_ranks_to_the_spare(drive):
    status = drive(failing_where(on("host-1")), 1, resources=WITH_A_SPARE, retry={"max": 2})
    assert (status["state"], status["attempts"], hosts_of(status)) == ("succeeded", 3, ["0", "2"])
    assert "RuntimeError('bad luck')" in excluded(status)["host-1"]
    assert "excluded   host-1: it was the cause twice" in summary.details(status)
    assert (assemblies(drive.run), of_kind(drive.run, "restart")[-1]["delay"]) == (1, 0)


def test_on_ascend_the_table_stays_in_the_order_of_the_addresses(drive):
    tables = []

    def is_struck(rank):
        with open(rank.order.env["RANK_TABLE_FILE"]) as table:
            tables.append([server["server_id"] for server in json.load(table)["server_list"]])
        return on("host-0")(rank)

    status = drive(failing_where(is_struck, ECC), 1, resources=WITH_A_SPARE)
    assert (hosts_of(status), tables[-4:]) == (["1", "2"], [["10.0.0.2", "10.0.0.3"]] * 4)


@pytest.mark.parametrize(
    ("error", "first", "retry", "reason"),
    [
        (ECC, None, {}, "a hardware error"),
        ("synchronize stream failed, error code is 507054", None, {}, "a hardware error"),
        ("odd noise", None, {"rules": [{"match": "odd", "then": "replace_node"}]}, "a rule in retry.rules"),
        ("aclrtSetDevice failed", lambda rank: rank.node.cards.pop(0), {"max": 1}, "card 0-1 has gone"),
    ],
)
def test_some_errors_exclude_a_node_at_once(drive, error, first, retry, reason):
    program = failing_where(on("host-1"), error, first or (lambda rank: None))
    status = drive(program, 1, resources=WITH_A_SPARE, retry=retry)
    assert (status["state"], status["attempts"]) == ("succeeded", 2)
    assert excluded(status)["host-1"].startswith(reason)


def test_without_a_spare_a_free_node_of_the_cluster_serves(drive):
    status = drive(failing_where(on("host-1")), 1, retry={"max": 2})
    assert (status["state"], hosts_of(status), list(excluded(status))) == (
        "succeeded",
        ["0", "2"],
        ["host-1"],
    )


@pytest.mark.parametrize("error", ["bad luck", ECC])
def test_a_node_that_none_can_replace_stays(drive, error):
    program = failing_where(lambda rank: rank.number == 3 and rank.attempt < 4, error)
    status = drive(program, retry={"max": 3})
    assert (status["state"], excluded(status), assemblies(drive.run)) == ("succeeded", {}, 1)
    assert any("No other can take" in event["text"] for event in of_kind(drive.run, "warning")) == (
        error == ECC
    )


@pytest.mark.parametrize(("error", "hosts"), [("bad luck", ["0", "1"]), (ECC, ["0"])])
def test_a_job_shrinks_for_a_hardware_error_but_not_on_a_suspicion(drive, error, hosts):
    resources = {"nodes": 2, "ranks_per_node": 2, "min_nodes": 1}
    assert hosts_of(drive(failing_where(on("host-1"), error), resources=resources, retry={"max": 3})) == hosts


@pytest.mark.parametrize("error", ["bad label", ECC])
@pytest.mark.parametrize("most", [2, 8])
def test_a_bug_that_follows_its_rank_costs_one_move_and_excludes_no_node(drive, error, most):
    program = failing_where(lambda rank: rank.number == 3, error)
    retry = {"max": most, "without_progress": 20}
    status = drive(program, 4, resources=WITH_A_SPARE | {"spare_nodes": 3}, retry=retry)
    assert (status["state"], excluded(status), hosts_of(status)) == ("failed", {}, ["0", "2"])
    warnings = [event["text"].partition(":")[0] for event in of_kind(drive.run, "warning")]
    assert warnings == ["node host-1 is excluded", "node host-1 is no longer excluded"]


def test_an_error_on_all_nodes_or_on_each_in_turn_blames_none(drive):
    program = failing_where(
        lambda rank: rank.attempt < 3 or (rank.attempt < 7 and rank.number == rank.attempt % 2 * 2)
    )
    status = drive(program, 1, resources=WITH_A_SPARE, retry={"max": 6, "without_progress": 9})
    assert (status["state"], hosts_of(status), of_kind(drive.run, "warning")) == ("succeeded", ["0", "1"], [])


def test_a_lost_node_is_replaced_by_the_spare_without_a_budget_and_without_a_new_gang(drive):
    status = drive(training(cut_its_link, 30), 1, resources=WITH_A_SPARE)
    assert (status["state"], hosts_of(status), assemblies(drive.run)) == ("succeeded", ["0", "2"], 1)


def test_a_lost_agent_does_not_use_up_the_spare(drive):
    status = drive(training(kill_its_agent), 1, resources=WITH_A_SPARE, retry={"max": 1})
    assert (status["state"], hosts_of(status)) == ("succeeded", ["0", "1"])


@pytest.mark.parametrize("fault", [cut_its_link, kill_its_agent])
def test_the_loss_of_a_spare_does_not_disturb_the_training(drive, fault):
    spares = []

    async def strike_the_spare(rank):
        spares.append(drive.run.stored_status()["spare_nodes"])
        await fault(drive.job.live["host-2"].ranks[0])

    status = drive(training(strike_the_spare, 30), 1, resources=WITH_A_SPARE)
    assert (status["state"], status["attempts"], spares, status["spare_nodes"]) == (
        "succeeded",
        1,
        [["host-2"]],
        [],
    )
    [warning] = of_kind(drive.run, "warning")
    assert "host-2" in warning["text"]


def test_a_spare_gets_the_code_that_has_changed_while_it_waited(drive, tmp_path):
    seen = {}

    def is_struck(rank):
        with open(f"{rank.order.cwd}/job.yaml") as file:
            seen[rank.attempt, rank.number] = file.read()
        (tmp_path / "code/job.yaml").write_text("edited")
        return on("host-1")(rank)

    drive(failing_where(is_struck), 1, resources=WITH_A_SPARE, retry={"max": 2})
    assert seen[2, 3] == seen[3, 3] == "edited"


def test_a_node_is_not_its_own_replacement(drive):
    def lose_the_agent(rank):
        rank.node.leave()

    program = failing_where(lambda rank: rank.number == 3 and rank.attempt < 3, first=lose_the_agent)
    assert drive(program, retry={"max": 2})["state"] == "succeeded"
    assert not any("excluded" in event["text"] for event in of_kind(drive.run, "warning"))


def with_held_cards(monkeypatch, is_held):
    holders = property(lambda node: ["pid 7 (python)"] * bool(is_held(node.offer.host)))
    monkeypatch.setattr(made_up.Node, "holders", holders)


@pytest.mark.parametrize("host", ["host-0", "host-2"])
def test_a_node_that_cannot_be_made_ready_costs_the_spare_and_not_the_job(drive, monkeypatch, host):
    with_held_cards(monkeypatch, host.__eq__)
    status = drive(training(), 1, resources=WITH_A_SPARE)
    assert status["state"] == "succeeded" and "held by pid 7" in excluded(status)[host]


def test_a_job_stays_small_if_the_node_that_came_back_is_of_no_use(drive, monkeypatch):
    async def come_and_go(rank):
        await cut_its_link(rank)
        with_held_cards(monkeypatch, "host-1".__eq__)
        asyncio.get_running_loop().call_later(40, drive.job.live.pop, "host-1")

    resources = {"nodes": 2, "ranks_per_node": 2, "min_nodes": 1}
    status = drive(training(come_and_go, 120), resources=resources, retry={"node_losses": 1})
    assert (status["state"], status["attempts"], list(excluded(status))) == ("succeeded", 3, ["host-1"])


def test_a_spare_that_cannot_be_had_is_a_warning(drive):
    assert drive(training(), resources=WITH_A_SPARE)["state"] == "succeeded"
    assert "asks for 1, and 0 could be had" in of_kind(drive.run, "warning")[0]["text"]


@pytest.mark.parametrize(("seconds", "words"), [(None, "failed"), (2.0, "took 2,000 ms"), (0.12, None)])
def test_after_a_collective_has_failed_pairs_find_the_node(drive, seconds, words):
    def spoil(rank):
        drive.job.live["host-1"].all_reduce_seconds = seconds

    program = failing_where(lambda rank: rank.attempt == 1, "EI0002: the peer did not answer", spoil)
    status = drive(program, 1, resources=WITH_A_SPARE, retry={"max": 1})
    assert (status["state"], hosts_of(status)) == ("succeeded", ["0", "2" if words else "1"])
    assert [words in reason for reason in excluded(status).values()] == [True] * bool(words)


@pytest.mark.parametrize("count", range(3, 10))
@pytest.mark.parametrize("bad_time", [None, 1.0])
def test_pairs_find_any_one_bad_node_and_never_blame_a_good_one(count, bad_time):
    rounds = rounds_of_pairs(count)
    assert all(len({*itertools.chain(*pairs)}) == 2 * len(pairs) for pairs in rounds)
    for how_many in (0, 1, 2, 3):
        for bad in map(set, itertools.combinations(range(count), how_many)):
            found = bad_among_pairs({p: bad_time if bad & {*p} else 0.1 for pairs in rounds for p in pairs})
            assert set(found) == bad if how_many < 2 else set(found) <= bad


def test_a_job_that_has_shrunk_grows_back_at_a_checkpoint(drive):
    async def come_and_go(rank):
        await cut_its_link(rank)
        asyncio.get_running_loop().call_later(40, drive.job.live.pop, "host-1")

    resources = {"nodes": 2, "ranks_per_node": 2, "min_nodes": 1}
    status = drive(training(come_and_go, 80), resources=resources, retry={"node_losses": 1})
    assert (status["state"], status["restarts"]) == ("succeeded", {"node_lost": 1})
    attempts = of_kind(drive.run, "attempt")
    assert [event["ranks"] for event in attempts] == [4, 2, 4]
    assert attempts[2]["from_step"] == max(p["step"] for p in drive.run.metrics() if p["attempt"] == 2)
