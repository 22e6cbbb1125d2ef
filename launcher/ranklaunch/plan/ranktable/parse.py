"""Reading a table of any form."""

from ranklaunch.plan.ranktable import syntax
from ranklaunch.plan.ranktable.entries import in_rank_order
from ranklaunch.plan.ranktable.fields import Fields, Findings
from ranklaunch.plan.ranktable.group_list import read_group_list
from ranklaunch.plan.ranktable.model import JsonObject, RankTable
from ranklaunch.plan.ranktable.rank_list import check_rank_list
from ranklaunch.plan.ranktable.server_list import read_server_list
from ranklaunch.spec.limits import MAX_RANKS


def parse_table(text: str, source: str) -> RankTable:
    """Raises InputError with every problem, its place and its remedy. `source` names the text there."""
    document, problems = syntax.load(text, source)
    return read_document(document, source, Findings(problems=problems))


def read_document(document: JsonObject, source: str, findings: Findings) -> RankTable:
    top = Fields(document, "", findings)
    is_plain_json = not findings.problems  # with duplicate keys, not even the status is certain
    if document.get("deploy_mode") == "lab" and not top.has("server_list"):
        remedy = "Let the launcher generate one, or write one of version 1.0 with `launch ranktable make`."
        raise syntax.refusal(
            source, [f'it has the older "lab" form (deploy_mode), which is not read. {remedy}']
        )
    form = _form(top)
    status = top.word("status", ("completed", "initializing"), required=form != "2.0")
    if status == "initializing":
        if not is_plain_json:
            raise syntax.refusal(source, findings.problems)
        return RankTable(form or "1.0", ready=False, servers=(), rank_count=0, document=document)
    if form is None:
        raise syntax.refusal(
            source,
            ["not a rank table: it has no server_list, group_list or rank_list. Check the path."],
        )

    entries = []
    if form == "2.0":
        rank_count = check_rank_list(top)
    else:
        entries = read_group_list(top) if form == "group_list" else read_server_list(top, form)
        rank_count = sum(len(entry.devices) for entry in entries)
    if rank_count > MAX_RANKS:
        findings.problems.insert(0, f"it has {rank_count:,} ranks. A job may have at most {MAX_RANKS:,}.")
    if findings.problems:
        raise syntax.refusal(source, findings.problems)
    if places := list(dict.fromkeys(findings.cleaned)):
        more = f" and {len(places) - 1} more" if len(places) > 1 else ""
        findings.remarks.append(
            f"letter case, blanks or leading zeros were forgiven at {places[0]}{more}. "
            "`launch` gives the ranks a clean copy; correct the file before HCCL reads it directly."
        )
    return RankTable(form, True, in_rank_order(entries), rank_count, document, tuple(findings.remarks))


def _form(top: Fields) -> str | None:
    if top.has("group_list") and not top.has("server_list"):
        return "group_list"
    if not (top.has("version") or top.has("server_list") or top.has("rank_list")):
        return None
    if version := top.word("version", ("1.0", "1.2", "2.0")):
        return version
    # The version has been reported; going by the content finds the other problems in the same pass.
    if top.has("rank_list"):
        return "2.0"
    if top.has("server_list"):
        return "1.2" if top.has("super_pod_list") else "1.0"
    return None
