"""What `**` finds."""

from ranklaunch.files import matching


def test_outputs_are_found_behind_links_and_watched_files_are_not(tmp_path):
    for name in ("out/a.ckpt", "out/.hydra/b.ckpt", "out/deep/c.ckpt", "data/d.ckpt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "out/linked").symlink_to(tmp_path / "data")

    def found(pattern, **options):
        return "".join(sorted({path.stem for path in matching(tmp_path, [pattern], [], **options)}))

    assert (found("out/**/*.ckpt"), found("out/**"), found("out/linked/**/*.ckpt")) == ("ac", "abc", "d")
    assert found("out/**/*.ckpt", as_outputs=True) == "acd"
