import contextlib
import json
import shutil
import sys

import h5py
import numpy as np
import pytest
import tiny_midas as tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fuzzing import SEEDED, damaged
from ranklaunch_worker.recipes.catalog import check_params
from ranklaunch_worker.recipes.midas import motorcycle
from ranklaunch_worker.recipes.midas.benchmarks import BENCHMARKS, Kitti, Sintel, Tum
from ranklaunch_worker.recipes.midas.mix import Mix
from ranklaunch_worker.session import UsageError

WRITERS = {Kitti: tiny.write_kitti, Sintel: tiny.write_sintel, Tum: tiny.write_tum}


def everything_in(data):
    return [data.sample(index, None) for index in range(len(data))]


def write_mega(root, depth, name="depths/a.h5"):
    photos = "Imgs" if name.startswith("RDs") else "imgs"
    tiny.save(root / f"mega/0001/{photos}/a.jpg", tiny.photo(8, 8))
    file = root / "mega/0001" / name
    file.parent.mkdir()
    with h5py.File(file, "w") as stored:
        stored["depth"] = depth
    tiny.write_listing(root, Mega=f"/mega/*/{photos}/*", RW="/ReDWeb_V1/Imgs/*")
    return file


def test_a_redweb_sample_is_normalised_rgb_and_the_unscaled_first_channel(tmp_path):
    root = tiny.write_redweb(tmp_path, count=1)
    (root / "ReDWeb_V1/Imgs/0.jpg").unlink()
    tiny.save(root / "ReDWeb_V1/Imgs/0.png", np.full((9, 7, 3), (255, 0, 51), np.uint8))
    tiny.save(root / "ReDWeb_V1/RDs/0.png", np.array([[[0, 9, 9], [200, 9, 9]]], np.uint8))
    photo, target, mask = Mix(root, 32).sample(0, None)
    assert photo.shape == (3, 32, 32)
    assert photo[:, 5, 5] == pytest.approx([0.515 / 0.229, -0.456 / 0.224, -0.206 / 0.225], rel=1e-5)
    assert target.tolist() == [[0] * 16 + [200] * 16] * 32
    assert mask.all()


def test_strays_letter_case_and_the_roots_own_name_do_not_matter(tmp_path):
    root = tiny.write_redweb(tmp_path / "Imgs" / "jpg[1]", count=3)
    photos, targets = root / "ReDWeb_V1/Imgs", root / "ReDWeb_V1/RDs"
    for stray in (".DS_Store", "._0.jpg", "Thumbs.db"):
        (photos / stray).write_text("stray")
    (photos / "1.jpg").rename(photos / "1.JPG")
    (targets / "2.png").rename(targets / "2.PNG")
    assert len(everything_in(Mix(root, 32))) == 3


def test_training_files_that_make_no_pair_are_counted(tmp_path, capsys):
    folder = tiny.write_redweb(tmp_path, count=4) / "ReDWeb_V1"
    (folder / "Imgs/.DS_Store").touch()
    Mix(tmp_path, 32)
    assert not capsys.readouterr().err
    (folder / "Imgs/1.jpg").rename(folder / "Imgs/1.tif")
    (folder / "Imgs/2.jpg").unlink()
    assert len(Mix(tmp_path, 32)) == 2
    photos, targets = capsys.readouterr().err.splitlines()
    assert photos.endswith(f"do not end in .jpg, .jpeg, .png (1, such as {folder}/Imgs/1.tif)")
    assert targets.endswith(f"targets without a photo (2, such as {folder}/RDs/1.png)")


def test_lists_with_a_byte_order_mark_are_read(tmp_path):
    mix, tum = tiny.write_redweb(tmp_path / "mix", count=2), tiny.write_tum(tmp_path / "tum")
    for file in (mix / "mixdata.json", *tum.glob("*/associate.txt")):
        file.write_text(file.read_text(), "utf-8-sig")
    assert len(Mix(mix, 32)) == 2
    assert [photo.name for _, photo, _ in Tum(tum, 32).frames] == ["0.5.png", "1.5.png", "2.5.png"]


@pytest.mark.parametrize("name", ["depths/a.h5", "RDs/a.png"])
def test_mega_is_inverted_and_masked_beside_a_set_of_pngs(tmp_path, name):
    write_mega(tiny.write_redweb(tmp_path, count=1), [[2.0, 0.0], [np.inf, 10.0]], name)
    (_, target, mask), (_, _, redweb_mask) = everything_in(Mix(tmp_path, 32))
    assert target[::16, ::16].tolist() == [[255, 0], [0, 51]]
    assert mask[::16, ::16].tolist() == [[1, 0], [0, 1]]
    assert redweb_mask.all()


def test_a_broken_hdf5_file_is_named(tmp_path):
    file = write_mega(tiny.write_redweb(tmp_path, count=1), [1.0, 2.0])
    with pytest.raises(UsageError, match=r"a\.h5 holds no HDF5 map /depth \(its shape"):
        Mix(tmp_path, 32).sample(0, None)
    file.write_text("broken")
    with pytest.raises(UsageError, match=r"a\.h5 holds no HDF5 map"):
        Mix(tmp_path, 32).sample(0, None)


def test_only_mega_needs_h5py(tmp_path, monkeypatch):
    tiny.write_redweb(tmp_path / "plain", count=1)
    write_mega(tiny.write_redweb(tmp_path / "mixed", count=1), [[1.0]])
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert len(everything_in(Mix(tmp_path / "plain", 32))) == 1
    with pytest.raises(UsageError, match="pip install h5py"):
        Mix(tmp_path / "mixed", 32)


@pytest.mark.parametrize(
    ("listing", "problem"),
    [
        (None, "mixdata.json does not exist"),
        ("{", "cannot be read as JSON"),
        ('{"img": {"RW": "/A/Imgs/*", "RW": "/B/Imgs/*"}}', 'key "RW" comes twice'),
        ([], 'needs "img"'),
        ({"img": {}}, 'needs "img"'),
        ({"img": {"RW": 1}}, 'needs "img"'),
        ({"img": {"RW": "/"}}, "is not a pattern"),
        ({"img": {"RW": "/Other/Imgs/*"}}, "matches no photo"),
        ({"img": {"RW": "/ReDWeb_V1/RDs/*"}}, "is in no folder named Imgs"),
        ({"img": {"RW": "/ReDWeb_V1/Imgs/*"}}, "1.jpg has no .*RDs/1.png"),
    ],
)
def test_a_wrong_training_layout_is_refused(tmp_path, listing, problem):
    tiny.write_redweb(tmp_path, count=2)
    (tmp_path / "ReDWeb_V1/RDs/1.png").unlink()
    (tmp_path / "mixdata.json").unlink()
    if listing is not None:
        (tmp_path / "mixdata.json").write_text(listing if isinstance(listing, str) else json.dumps(listing))
    with pytest.raises(UsageError, match=f"params.data: .*{problem}.*Expected, on every node: mixdata"):
        Mix(tmp_path, 32)


@pytest.mark.parametrize("file", ["Imgs/0.jpg", "RDs/0.png"])
def test_a_broken_training_image_is_named(tmp_path, file):
    path = tiny.write_redweb(tmp_path, count=1) / "ReDWeb_V1" / file
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(UsageError, match=f"{file} cannot be read"):
        Mix(tmp_path, 32).sample(0, None)


@pytest.mark.parametrize(
    ("kind", "size", "net_size", "cap"),
    [
        (Kitti, (375, 1242), (384, 1280), 80),
        (Sintel, (436, 1024), (160, 384), 72),
        (Tum, (480, 640), (288, 384), 10),
    ],
)
def test_a_benchmark_gives_the_published_input_size_and_full_depth_in_metres(
    tmp_path, kind, size, net_size, cap
):
    photo, scene = kind(WRITERS[kind](tmp_path, size), 384).sample(0, None)
    assert photo.shape == (3, *net_size)
    assert scene.cap == cap
    np.testing.assert_array_equal(scene.depth, tiny.metres(*size))  # all 16 bits
    assert np.count_nonzero(~scene.known) == 1  # the hole; Sintel's occlusions play no part


def test_tum_is_read_as_rgb_and_in_both_forms_of_listing(tmp_path):
    [sequence] = tiny.write_tum(tmp_path).iterdir()
    tiny.save(sequence / "rgb/1.5.png", np.full((24, 32, 3), (255, 0, 0), np.uint8))
    lines = "# pairs\n\nrgb/0.5.png depth/0.7.png\r\n1.5 rgb/1.5.png 1.7 depth/1.7.png\n"
    (sequence / "associate.txt").write_text(lines)
    data = Tum(tmp_path, 32)
    assert (len(data), data.name(1)) == (2, f"{sequence.name}_1.5")
    red, green, blue = data.sample(1, None)[0][:, 0, 0]
    assert red > 0 > max(green, blue)
    (sequence / "associate.txt").write_text(lines + "rgb/2.5.png\n")
    with pytest.raises(UsageError, match=r"params\.tum: line 5 of .*associate\.txt"):
        Tum(tmp_path, 32)


def test_a_tum_list_in_another_encoding_is_refused(tmp_path):
    [file] = tiny.write_tum(tmp_path).glob("*/associate.txt")
    file.write_text(file.read_text(), "utf-16")  # as PowerShell's > writes
    with pytest.raises(UsageError, match=r"associate\.txt is not in UTF-8: save it"):
        Tum(tmp_path, 32)


@pytest.mark.parametrize("name", ["unlisted_person", "walking_xyz"])
def test_a_tum_sequence_that_is_not_read_is_counted(tmp_path, capsys, name):
    [sequence] = tiny.write_tum(tmp_path).iterdir()
    other = shutil.copytree(sequence, tmp_path / name)
    if name.endswith("_person"):
        (other / "associate.txt").unlink()
    assert len(Tum(tmp_path, 32)) == 3
    assert f"associate.txt lists (3, such as {other}/depth/0.7.png)" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [Kitti, Sintel])
def test_a_depth_map_without_its_photo_is_counted(tmp_path, capsys, kind):
    _, photo, depth = kind(WRITERS[kind](tmp_path), 32).frames[1]
    assert not capsys.readouterr().err
    photo.unlink()
    assert len(kind(tmp_path, 32)) == 1
    assert f"depth maps without a photo (1, such as {depth})" in capsys.readouterr().err


@pytest.mark.parametrize("kind", BENCHMARKS)
def test_a_missing_empty_or_incomplete_benchmark_is_refused(tmp_path, kind):
    with pytest.raises(UsageError, match=f"params.{kind.parameter}: .*absent does not exist. Expected"):
        kind(tmp_path / "absent", 32)
    with pytest.raises(UsageError, match=f"params.{kind.parameter}: .* holds no frames. Expected"):
        kind(tmp_path, 32)
    _, _, depth = kind(WRITERS[kind](tmp_path), 32).frames[1]
    depth.unlink()
    with pytest.raises(UsageError, match=f"params.{kind.parameter}: .*{depth.name}.* Expected"):
        kind(tmp_path, 32)


@pytest.mark.parametrize("kind", BENCHMARKS)
def test_a_benchmarks_bad_files_are_named(tmp_path, kind):
    data = kind(WRITERS[kind](tmp_path), 32)
    (_, photo, _), (_, _, depth) = data.frames[:2]
    tiny.save(photo, tiny.photo(5, 5))
    with pytest.raises(UsageError, match=f"is not of the size of .*{photo.name}"):
        data.sample(0, None)
    for content in (depth.read_bytes()[:60], b"", bytes(20)):
        depth.write_bytes(content)
        with pytest.raises(UsageError, match=f"{depth.name} cannot be read"):
            data.sample(1, None)


def test_depth_of_eight_bits_is_refused(tmp_path):
    data = Tum(tiny.write_tum(tmp_path), 32)
    Image.new("L", (32, 24)).save(data.frames[0][2])
    with pytest.raises(UsageError, match="is not a 16-bit grey image"):
        data.sample(0, None)


def test_the_demonstration_trains_only_on_columns_that_it_does_not_score():
    import skimage.data

    photo, _, disparity = skimage.data.stereo_motorcycle()
    crops, tiles = motorcycle.load(32)
    np.testing.assert_array_equal(np.hstack([crops.pixels, tiles.pixels]), photo)
    np.testing.assert_array_equal(np.hstack([crops.disparity, tiles.disparity]), disparity)


def test_the_demonstrations_unknown_pixels_are_masked():
    crops, tiles = motorcycle.load(64)
    _, target, mask = crops.sample(0, np.random.default_rng(0))
    assert 0.5 < mask.mean() < 1
    assert not target[mask == 0].any()
    assert 7 < target[mask == 1].min() < target.max() < 60
    for _, scene in everything_in(tiles):
        assert 0.5 < scene.known.mean() < 1
        assert 2 < scene.depth[scene.known].min() < scene.depth.max() < 5.1


@pytest.mark.parametrize(
    ("params", "name"),
    [
        ({"image_size": 100}, "image_size"),
        ({"width": 5}, "width"),
        ({"blocks": [1, 1]}, "blocks"),
        ({"blocks": [1, 1, 0, 1]}, "blocks"),
        ({"image_size": 32, "batch_size": 1}, "batch_size"),
    ],
)
def test_a_net_that_cannot_be_built_is_refused(params, name):
    assert [problem[0] for problem in check_params("midas", params)] == [name]


@SEEDED
@given(damaged("rgb/0.5.png depth/0.7.png\n1.5 rgb/1.5.png 1.7 depth/1.7.png\n", [*"#/."]))
def test_any_tum_list_names_files_or_is_refused(tmp_path_factory, text):
    [file] = tiny.write_tum(root := tmp_path_factory.mktemp("tum")).glob("*/associate.txt")
    file.write_text(text)
    with contextlib.suppress(UsageError):
        assert all(photo.is_file() and depth.is_file() for _, photo, depth in Tum(root, 32).frames)


@SEEDED
@given(st.integers(0, 16), st.binary(max_size=6), st.integers(0, 6))
def test_any_sintel_depth_file_is_read_or_refused(tmp_path_factory, start, new, length):
    data = Sintel(tiny.write_sintel(tmp_path_factory.mktemp("sintel")), 32)
    whole = (file := data.frames[0][2]).read_bytes()
    file.write_bytes(whole[:start] + new + whole[start + length :])
    with contextlib.suppress(UsageError):
        assert data.read_depth(file).ndim == 2
