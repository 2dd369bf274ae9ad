import json
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import bier_jax
from bier_jax import UserError, files
from bier_jax.embedder import Embedder
from tests import tiny


def counts(**given):
    return dict.fromkeys(("added", "changed", "removed", "unchanged", "broken"), 0) | given


def labels(model, file="g.db"):
    """By path, once each vector is seen to be that of the picture that is there now."""
    gallery = model.open_gallery(file)
    np.testing.assert_allclose(gallery.vectors, model.embed(gallery.paths.tolist()), atol=1e-4)
    matches = gallery.search_vectors(gallery.vectors[:1], len(gallery))[0]
    return {match["path"]: match["label"] for match in matches}


def on_disk(folder="photos"):
    return {str(path): path.parent.name for path in Path(folder).glob("*/*.png")}


def test_the_shops_week(bier, shop, finished_run, photos, embedded, monkeypatch):
    def index(*words):
        Path("stock.csv").write_text(
            "path,label,category\n"
            + "".join(f"{at},{name},aisle {int(name[-1]) % 2}\n" for at, name in on_disk().items())
        )
        embedded.clear()
        return json.loads(bier("index", "--gallery=shop.db", "--json", *words, "stock.csv"))

    shutil.copytree(finished_run / "model", "model")
    assert index("--model=model") == counts(added=24)
    shutil.copy(photos / "class 09/0.png", "photos/class 00/new.png")
    shutil.copy(photos / "class 09/1.png", "photos/class 01/1.png")
    os.rename("photos/class 01/2.png", "photos/class 01/renamed.png")
    os.rename("photos/class 02/3.png", "photos/class 03/refiled.png")
    os.remove("photos/class 03/4.png")
    assert index() == counts(added=1, changed=2, removed=1, unchanged=21)
    assert sorted(embedded) == ["1.png", "new.png"]

    moved = shop.rename(shop.with_name("moved"))
    monkeypatch.chdir(moved.parent)
    query = moved / "photos/class 01/renamed.png"
    words = ["--gallery=moved/shop.db", "--where=category=aisle 1", "--k=99", "--json", query]
    matches = json.loads(bier("search", *words))["matches"]
    expected = {at: name for at, name in on_disk("moved/photos").items() if name[-1] in "13"}
    assert {match["path"]: match["label"] for match in matches} == expected
    assert matches[0]["path"] == "moved/photos/class 01/renamed.png"
    assert (matches[0]["score"], matches[0]["category"]) == (pytest.approx(1), "aisle 1")
    monkeypatch.chdir(moved)
    assert (index(), embedded) == (counts(unchanged=24), [])


def test_swaps_copies_and_a_kept_date_are_followed_by_content(shop, model, photos, embedded):
    bier_jax.index("photos", "g.db", model)
    before = model.open_gallery("g.db")
    first, second, third, fourth = sorted(Path("photos/class 00").iterdir())[:4]
    renamed, replaced = (before.search(path, 1)[0][0]["id"] for path in (third, fourth))
    for source, target in ((first, "spare"), (second, first), ("spare", second)):
        os.rename(source, target)
    third.rename(third.with_name("z.png"))
    shutil.copy(first, "photos/class 01/copy.png")
    dates = fourth.stat().st_atime_ns, fourth.stat().st_mtime_ns
    shutil.copy(photos / "class 09/0.png", fourth)
    os.utime(fourth, ns=dates)
    embedded.clear()
    assert before.refreshed() is before
    assert bier_jax.index("photos", "g.db", model) == counts(added=1, changed=3, unchanged=21)
    assert embedded == [fourth.name]
    assert labels(model) == on_disk()
    after = before.refreshed()
    assert (after.entry(renamed)["path"], after.entry(replaced)) == ("photos/class 00/z.png", None)
    assert len(before) == 24
    assert sqlite3.connect("g.db").execute("SELECT count(*) FROM vectors").fetchone() == (24,)


def test_only_the_given_paths_lose_images_and_a_part_keeps_its_labels(shop, model):
    os.renames("photos/class 00", "photos/brand/a")
    os.renames("photos/class 01", "photos/brand/b")
    os.renames("photos/class 02", "photos/other/c")
    os.renames("photos/class 03", "more/d")
    bier_jax.index("photos", "g.db", model)
    assert bier_jax.index("more", "g.db", model) == counts(added=6)
    for path in ("photos/brand/a/0.png", "photos/brand/b/0.png"):
        os.rename(path, f"{path}.bak")
    part = ["photos/brand/a", "photos/other/c/1.png"]
    assert bier_jax.index(part, "g.db", model) == counts(removed=1, unchanged=6)
    os.rename("photos/brand/b/0.png.bak", "photos/brand/b/0.png")
    found = labels(model)
    assert len(found) == 23
    assert set(found.values()) == {"brand/a", "brand/b", "other/c", "d"}


@pytest.mark.parametrize("fault", ["missing", "empty", "dead link"])
def test_an_unmounted_disk_drops_nothing(shop, model, fault):
    os.renames("photos/class 03", "disk/class 03")
    os.symlink(shop / "disk/class 03", "photos/class 03")
    paths = ["photos"] if fault == "dead link" else ["photos/class 00", "disk"]
    bier_jax.index(paths, "g.db", model)
    before = Path("g.db").read_bytes()
    os.remove("photos/class 00/0.png")
    shutil.rmtree("disk")
    if fault == "empty":
        os.makedirs("disk/class 03")
    with pytest.raises(UserError, match="disk mounted"):
        bier_jax.index(paths, "g.db", model)
    assert Path("g.db").read_bytes() == before


@pytest.mark.parametrize("held", ["two classes", "many images", "a link", "one class"])
def test_an_emptied_subfolder_is_a_disk_that_is_away_unless_it_was_a_class(
    shop, model, held, monkeypatch
):
    disk = Path("photos/class 03")
    if held == "two classes":
        os.rename("photos/class 02", disk / "class 02")
    elif held == "many images":
        monkeypatch.setattr("bier_jax.gallery.listing._MOST_IN_AN_EMPTIED_FOLDER", 5)
    elif held == "a link":
        disk.symlink_to(disk.rename(shop / "disk"))
    bier_jax.index("photos", "g.db", model)
    shutil.rmtree(real := disk.resolve())
    real.mkdir()
    if held != "one class":
        with pytest.raises(UserError, match="class 03 is empty"):
            bier_jax.index("photos", "g.db", model)
        assert len(model.open_gallery("g.db")) == 24
        disk.unlink() if held == "a link" else disk.rmdir()
    bier_jax.index("photos", "g.db", model)
    assert labels(model) == on_disk()


@pytest.mark.parametrize("glob", ["*", "*/*/*"])
def test_a_part_of_what_a_glob_gave_keeps_its_labels(shop, model, glob):
    for number, name in enumerate(("brand/a", "brand/b", "other/c", "other/d")):
        os.renames(f"photos/class 0{number}", f"photos/{name}")
    bier_jax.index(sorted(Path("photos").glob(glob)), "g.db", model)
    shutil.copytree("photos/brand/a", "photos/brand/e")
    for part in ("photos/other/c/1.png", "photos/other/d", "photos/brand"):
        assert bier_jax.index(part, "g.db", model)["changed"] == 0
    found = labels(model)
    assert len(found) == 30
    assert all(f"photos/{label}" == os.path.dirname(path) for path, label in found.items())


def test_a_manifest_outranks_its_folder_while_it_lists_a_photo(shop, model, photos, monkeypatch):
    def listed():
        gallery = model.open_gallery("g.db")
        matches = gallery.search("list.png", 99, where={"price": "3"})[0]
        return {match["label"]: gallery.vector(match["id"]) for match in matches}

    rows = ["path,label,price,x1,y1,x2,y2", "photos/class 00/0.png,box,3,0,0,5,10"]
    Path("list.csv").write_text("\n".join([*rows, "photos/class 00/0.png,mug,3,,,,"]))
    shutil.copy(photos / "class 09/0.png", "list.png")
    bier_jax.index(["photos", "list.csv"], "g.db", model)
    assert listed().keys() == {"box", "mug"}

    shutil.copy("list.png", "photos/class 00/0.png")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Embedder, "batches", mock.Mock(side_effect=KeyboardInterrupt))
        bier_jax.index("photos", "g.db", model)
    assert bier_jax.index("photos", "g.db", model) == counts(changed=2, unchanged=23)
    with Image.open("list.png") as image:
        expected = model.embed([image.crop((0, 0, 5, 10)), image])
    np.testing.assert_allclose([listed()["box"], listed()["mug"]], expected, atol=1e-4)

    Path("list.csv").write_text("\n".join(rows))
    assert bier_jax.index(["list.csv", "photos"], "g.db", model) == counts(changed=1, unchanged=24)
    assert listed().keys() == {"box"}


@pytest.mark.parametrize("linked", ["g.db", "photos"])
def test_paths_through_a_link_or_a_tilde_still_move_together(
    shop, finished_run, monkeypatch, linked
):
    shutil.copytree(finished_run / "model", "model")
    shop.with_name("link").symlink_to(shop)
    monkeypatch.setenv("HOME", str(shop.parent))
    paths = (f"~/link/{name}" if name == linked else name for name in ("photos", "g.db"))
    bier_jax.index(*paths, "~/shop/model")
    monkeypatch.chdir(shop.rename(shop.with_name("moved")))
    gallery = bier_jax.open_gallery("g.db")
    assert set(gallery.paths) == set(map(os.path.abspath, on_disk()))


def test_the_photos_the_gallery_and_the_model_each_move_alone(shop, model, finished_run, embedded):
    shutil.copytree(finished_run / "model", "model")
    bier_jax.index("photos", "g.db", "model")
    embedded.clear()
    os.rename("photos", "pictures")
    os.remove("pictures/class 00/0.png")
    assert bier_jax.index("pictures", "g.db") == counts(removed=1, unchanged=23)
    # Where the gallery goes, other pictures have the same names.
    for path in on_disk("pictures"):
        Path("else", path).parent.mkdir(parents=True, exist_ok=True)
        Path("else", path).write_bytes(b"another picture")
    os.rename("g.db", "else/g.db")
    assert labels(model, "else/g.db") == on_disk("pictures")
    assert bier_jax.index("pictures", "else/g.db") == counts(unchanged=23)
    assert labels(model, "else/g.db") == on_disk("pictures")

    os.rename("model", "kept")
    with pytest.raises(UserError, match="no longer in"):
        bier_jax.open_gallery("else/g.db")
    bier_jax.index("pictures", "else/g.db", "kept")
    assert bier_jax.open_gallery("else/g.db").embedder.source == str(shop / "kept")
    os.symlink("pictures", "link")
    assert bier_jax.index("link", "else/g.db") == counts(unchanged=23)
    assert (len(model.open_gallery("else/g.db")), embedded) == (23, [])


def test_a_changed_model_is_refused_and_another_precision_is_not(bier, shop, finished_run, model):
    shutil.copytree(finished_run / "model", "model")
    bier("index", "--model=model", "--precision=bfloat16", "--gallery=g.db", "photos")
    assert model.search("photos/class 02/1.png", "g.db")[0][0]["path"] == "photos/class 02/1.png"
    assert "--model" in bier("index", "--learners=1", "--gallery=g.db", "photos", status=2)
    before = Path("g.db").read_bytes()
    files.write_json("model/config.json", tiny.read(shop, "model/config.json") | {"fit": "pad"})
    for command in ("index", "search", "identify"):
        assert "made by model" in bier(command, "--gallery=g.db", "photos", status=2)
    assert Path("g.db").read_bytes() == before


def test_an_unchanged_folder_with_a_broken_file_needs_no_jax(shop, model, caplog):
    Path("photos/class 00/0.png").write_bytes(b"cut short")
    Path("photos/class 03/0.png").write_bytes(b"")
    assert bier_jax.index("photos", "g.db", model) == counts(added=22, broken=2)
    assert caplog.text.count("0.png cannot be read") == 2
    before = os.stat("g.db").st_mtime_ns
    words = ["index", f"--model={model.source}", "--gallery=g.db", "--json", "photos"]
    script = f"import sys, bier_jax.main as m; m.execute({words}); assert 'jax' not in sys.modules"
    environment = os.environ | {"PYTHONPATH": str(tiny.ROOT)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert json.loads(printed) == counts(unchanged=22, broken=2)
    assert os.stat("g.db").st_mtime_ns == before


def test_a_manifests_boxes_and_columns_are_kept(bier, shop, model):
    Path("list.csv").write_text(
        "path;label;x1;y1;x2;y2;id;Größe\n"
        "photos/class 00/0.png;<b>;0;0;5.1;10;A-1;1,50\n"
        "photos/class 00/0.png;right;5;0;10;10;A-2;\n"
        "photos/class 01/0.png;whole;;;;;A-3;2\n"
    )
    assert bier_jax.index("list.csv", "g.db", model) == counts(added=3)
    assert bier_jax.index("photos", "g.db", model) == counts(added=23, unchanged=1)
    printed = bier("search", "--gallery=g.db", "--json", "--k=1", "--html=a.html", "list.csv")
    left, right, whole = (json.loads(line)["matches"][0] for line in printed.splitlines())
    assert left == {
        "path": "photos/class 00/0.png",
        "score": pytest.approx(1),
        "label": "<b>",
        "id": 1,
        "box": [0, 0, 5.1, 10],
        "id_": "A-1",
        "Größe": "1,50",
    }
    assert (right["label"], whole["label"], "box" in whole) == ("right", "whole", False)
    assert all(text in Path("a.html").read_text() for text in ("&lt;b&gt;", "[0, 0, 5.1, 10]"))
    assert model.open_gallery("g.db").columns["Größe"] == ["1,50", "2"]
    Path("list.csv").write_text("path,label,x1,y1,x2,y2\nphotos/class 00/0.png,new,5,0,10,10\n")
    assert bier_jax.index("list.csv", "g.db", model) == counts(changed=1, removed=2)


def test_odd_names_and_no_labels(shop, model):
    os.renames("photos/class 00", "it's 100% #1?/photos")
    os.rename("it's 100% #1?/photos/0.png", odd := "it's 100% #1?/photos/caf\udce9.png")
    bier_jax.index("it's 100% #1?/photos", file := "it's 100% #1?/g.db", model)
    assert bier_jax.index("it's 100% #1?/photos", file) == counts(unchanged=6)
    assert labels(model, file)[odd] is None
    with pytest.raises(UserError, match="two labels"):
        model.open_gallery(file).identify(odd)


def test_another_kind_of_file_is_left_alone(bier, shop, finished_run):
    Path("notes.db").write_text("some notes " * 20)
    sqlite3.connect("theirs.db").execute("CREATE TABLE images (name)")
    for file in map(Path, ("notes.db", "theirs.db", "photos/class 00/0.png")):
        before = file.read_bytes()
        for command in ("index", "search"):
            words = [command, f"--model={finished_run}", f"--gallery={file}", "photos"]
            assert file.name in bier(*words, status=2)
        assert file.read_bytes() == before
    assert "Give --model" in bier("index", "--gallery=new.db", "photos", status=2)
    assert "no file" in bier("search", "--gallery=new.db", "photos", status=2)


def test_a_stopped_embed_continues(shop, model, embedded, monkeypatch):
    from bier_jax import api

    batches = Embedder.batches

    def stopping(self, records, broken):
        yield from batches(self, records.take(np.arange(10)), broken)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Embedder, "batches", stopping)
        patch.setattr("bier_jax.gallery.progress._SECONDS_BETWEEN_COMMITS", 0)
        api.embed(model, ["photos"], "out.npz")
    shutil.copy("photos/class 03/0.png", "photos/class 00/0.png")
    embedded.clear()
    api.embed(model, ["photos"], "out.npz")
    assert len(embedded) == 15
    assert labels(model, "out.npz") == on_disk()
    assert not list(files.cache_dir("galleries").glob("*.db"))
