"""`launch metrics --csv` in a spreadsheet."""

import codecs
import csv
import io

from written_run import WrittenRun, launch


def exported(tmp_path, names):
    run = WrittenRun(tmp_path / "run")
    run.writer.add_metrics(1, {0: [(100.5, 3, dict.fromkeys(names, 1))]})
    raw = launch("metrics", run.path, "--csv").raw
    return raw, [row["name"] for row in csv.DictReader(io.StringIO(raw.decode("utf-8-sig")))]


def test_names_that_a_spreadsheet_would_convert_are_marked_as_text(tmp_path):
    formulas = ["=1+1", "+a", "-a", "@a", " =a", "\ta", "\N{FULLWIDTH EQUALS SIGN}a", "#N/A", "'a"]
    values = ["007", "1e5", ".5", "(5)", "$5", "50%", "1/2", "2026-01-02", "3:00", "TRUE", "false"]
    names = [*formulas, *values, "MAR1", "Sept-2", "december 5, 2026"]
    assert exported(tmp_path, names)[1] == [f"'{name}" for name in names]


def test_no_formula_starts_where_other_locales_split_cells(tmp_path):
    assert exported(tmp_path, ["a;=1+1", "a\n@b", "a;b"])[1] == ["a;'=1+1", "a\n'@b", "a;b"]


def test_ordinary_names_stay_and_need_no_byte_order_mark(tmp_path):
    names = ["loss", "val/top1", "margin1", "decay-2", "true_positives", "_x", "a-b", "mAP@0.5", 'a,"b"']
    raw, read = exported(tmp_path, names)
    assert read == names and raw.startswith(b"attempt,")


def test_other_scripts_than_latin_come_with_the_mark_that_excel_needs(tmp_path):
    raw, read = exported(tmp_path, ["loss", "损失"])
    assert read == ["loss", "损失"] and raw.startswith(codecs.BOM_UTF8)
