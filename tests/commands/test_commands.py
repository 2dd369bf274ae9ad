import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
from PIL import Image

import bier_jax
from bier_jax import files
from bier_jax.main import execute
from tests import tiny


@pytest.fixture(scope="module")
def gallery(finished_run, photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("gallery") / "gallery.npz"
    assert execute(["embed", f"--model={finished_run}", f"--out={out}", str(photos)]) == 0
    return out


def test_help_imports_no_array_library():
    script = "import sys, bier_jax.main as m; m.parse(['report', 'x']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"jax", "numpy", "ml_collections"} & set(loaded)


def test_every_route_gives_the_same_vectors(bier, finished_run, gallery, tmp_path):
    trained, embedded = np.load(finished_run / "embeddings.npz"), np.load(gallery)
    paths, model = trained["paths"].tolist(), bier_jax.load(finished_run / "model")
    images = [Image.open(path) for path in paths]
    for format in ("onnx", "stablehlo"):
        bier(
            "export", f"--model={finished_run}", f"--format={format}", f"--out={tmp_path / format}"
        )
    session = onnxruntime.InferenceSession(tmp_path / "onnx")
    routes = [
        embedded["embeddings"][np.searchsorted(embedded["paths"], paths)],
        model.embed(paths),
        model.embed(images),
        model.embed(np.stack(images)),
        np.concatenate([model.embed(path) for path in paths]),
        session.run(None, {session.get_inputs()[0].name: np.stack(images)})[0],
        jax.export.deserialize(bytearray((tmp_path / "stablehlo").read_bytes())).call(
            np.stack(images)
        ),
    ]
    for vectors in routes:
        np.testing.assert_allclose(vectors, trained["embeddings"], atol=5e-5)


def test_new_batch_sizes_do_not_compile(finished_run, caplog):
    model = bier_jax.load(finished_run)
    with jax.log_compiles():
        for count in (0, 1, 2, 7, 30, 150, 197, 400):
            assert model.embed(np.zeros((count, 10, 10, 3), np.uint8)).shape == (count, 12)
    assert caplog.text.count("Compiling jit(forward)") == 2


def test_loading_and_embedding_leave_the_process_as_it_was(finished_run, photos):
    script = f"""
import ctypes, os, sys, jax, numpy, threadpoolctl, PIL.Image
def state():
    threads = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()[:1]]
    settings = jax.config.jax_compilation_cache_dir, PIL.Image.MAX_IMAGE_PIXELS
    return dict(os.environ), threads, settings
jax.devices()
before = state()
class Watched(ctypes.CDLL):
    def __getattr__(self, name):
        assert name != "mallopt"
        return super().__getattr__(name)
ctypes.CDLL = Watched
import bier_jax
bier_jax.load({str(finished_run)!r}).embed({str(photos / "class 00/0.png")!r})
assert state() == before and sys.modules.get("torch", 0) is not None
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_open_file_is_embedded_as_its_bytes_are(finished_run, photos):
    model, path = bier_jax.load(finished_run), photos / "class 00/0.png"
    with path.open("rb") as file:
        found = [model.embed(file), model.embed([io.BytesIO(path.read_bytes())])]
    np.testing.assert_array_equal(found, [model.embed(path)] * 2)


def test_embedding_works_without_a_cache(bier, finished_run, photos, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BIER_CACHE", str(tmp_path / "file"))
    assert "144 vectors" in bier(
        "embed", f"--model={finished_run}", f"--out={tmp_path}/o.npz", photos
    )


def test_no_command_replaces_a_file_of_another_kind(bier, finished_run, photos, gallery, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    photo, theirs = Path(shutil.copy(photos / "class 00/0.png", tmp_path)), tmp_path / "theirs.npz"
    np.savez(theirs, embeddings=np.eye(3))
    for target, words in {
        run / "model/model.safetensors": ["export", "--out={}"],
        photo: ["export", "--format=stablehlo", "--out={}"],
        theirs: ["embed", "--out={}", photo],
        run / "report.html": ["search", f"--gallery={gallery}", "--html={}", photo],
    }.items():
        before = target.read_bytes()
        refusal = bier(*(str(word).format(target) for word in words), f"--model={run}", status=2)
        assert target.name in refusal
        assert target.read_bytes() == before


def test_a_users_gallery_in_the_run_folder_does_not_reach_the_report(
    bier, finished_run, gallery, tmp_path
):
    run = shutil.copytree(finished_run, tmp_path / "run")
    bier("report", run)
    before = (run / "report.html").read_text()
    shutil.copy(gallery, run / "gallery.npz")
    bier("report", run)
    assert (run / "report.html").read_text() == before


def test_evaluating_a_model_or_its_embeddings_repeats_the_runs_figures(bier, finished_run):
    expected = tiny.read(finished_run, "results.json")
    for source in (
        f"--model={finished_run / 'model'}",
        f"--embeddings={finished_run}/embeddings.npz",
    ):
        found = json.loads(bier("evaluate", source, "--json"))
        assert found["map@r"] == pytest.approx(expected["map@r"])
        short = json.loads(bier("evaluate", source, "--json", "--learners=2"))
        assert short["map@r"] == pytest.approx(expected["prefix_map@r"][1])
    assert f"{expected['map@r']:.2%}" in bier("evaluate", source)


def test_evaluating_on_data_scores_every_class(bier, finished_run, photos, gallery):
    found = json.loads(
        bier("evaluate", f"--model={finished_run}", f"--data={photos}", "--json", "--nmi")
    )
    stored = np.load(gallery)
    scores = stored["embeddings"] @ stored["embeddings"].T - 9 * np.eye(144)
    assert found["recall@1"] == pytest.approx(
        np.mean(stored["labels"][scores.argmax(1)] == stored["labels"])
    )
    assert found["queries"] == 144
    assert 0 < found["nmi"] <= 1
    assert (
        found["data"]["trained_on_images"]
        == tiny.read(finished_run, "results.json")["data"]["train_images"]
    )


def test_evaluating_on_data_that_names_its_parts_scores_its_test_part(
    bier, finished_run, photos, tmp_path
):
    unseen = sorted(set(np.load(finished_run / "embeddings.npz")["labels"]))
    for folder in photos.iterdir():
        shutil.copytree(
            folder, tmp_path / ("test" if folder.name in unseen else "train") / folder.name
        )
    command = ["evaluate", f"--model={finished_run}", f"--data={tmp_path}"]
    found = json.loads(bier(*command, "--json"))
    assert found["map@r"] == pytest.approx(tiny.read(finished_run, "results.json")["map@r"])
    assert (found["queries"], found["data"]["trained_on_images"]) == (36, 0)
    trained = tiny.read(finished_run, "results.json")["data"]["train_images"]
    assert f"{trained} of the 108" in bier(*command[:2], f"--data={tmp_path}/train")


def test_a_copy_of_a_file_is_no_match_for_it(bier, finished_run, photos, tmp_path):
    """With every photo there twice, each query's best match would be its own copy."""
    own = shutil.copytree(photos, tmp_path / "photos")
    for path in list(own.glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))

    def recall(*words):
        return json.loads(bier("evaluate", *words, "--json"))["recall@1"]

    model = f"--model={finished_run}"
    expected = recall(model, f"--data={photos}")
    bier("embed", model, f"--out={tmp_path}/twice.npz", own)
    assert (
        recall(model, f"--data={own}") == recall(f"--embeddings={tmp_path}/twice.npz") == expected
    )
    results = tiny.train(own, tmp_path / "run", {"train.steps": 0})
    untrained = tiny.read(finished_run, "results.json")["untrained"]["recall@1"]
    assert results["recall@1"] == recall(f"--model={tmp_path}/run") == untrained < 1


def test_frames_of_one_clip_are_neither_matches_nor_misses(bier, finished_run, photos, tmp_path):
    """Each class has two clips of three frames, and the oracle drops a query's own."""
    rows = [(photos / f"class 0{c}/{n}.png", c, n // 3) for c in range(8) for n in range(6)]
    table = tmp_path / "clips.csv"
    table.write_text("\n".join(["path,label,sequence", *(",".join(map(str, row)) for row in rows)]))
    paths, labels, clips = map(np.array, zip(*rows, strict=True))
    vectors = bier_jax.load(finished_run).embed(paths)
    own = (labels[:, None] == labels) & (clips[:, None] == clips)
    expected = np.mean(labels[np.where(own, -9, vectors @ vectors.T).argmax(1)] == labels)

    bier("embed", f"--model={finished_run}", f"--out={tmp_path}/clips.npz", table)
    for words in (
        [f"--model={finished_run}", f"--data={table}"],
        [f"--embeddings={tmp_path}/clips.npz"],
    ):
        assert json.loads(bier("evaluate", *words, "--json"))["recall@1"] == pytest.approx(expected)


def test_a_manifests_queries_are_scored_against_its_gallery(bier, finished_run, photos, tmp_path):
    roles = ["train,", "test,query", "test,gallery"]
    rows = [f"{photos}/class 0{c}/{n}.png,{c},{roles[n // 2]}" for c in range(3) for n in range(6)]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,split,role", *rows]))
    found = bier("evaluate", f"--model={finished_run}", f"--data={tmp_path}/list.csv", "--json")
    assert json.loads(found)["queries"] == 6


@pytest.mark.parametrize(("flags", "width"), [((), 12), (("--learners=2",), 6)])
def test_search_gives_the_exact_neighbours(bier, finished_run, gallery, tmp_path, flags, width):
    stored, page = np.load(gallery), tmp_path / "found.html"
    vectors = stored["embeddings"][:, :width]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    command = ["search", f"--model={finished_run}", f"--gallery={gallery}", *flags, "--k=3"]
    lines = bier(*command, "--json", f"--html={page}", *stored["paths"][[5, 50]]).splitlines()
    for row, found in zip((5, 50), map(json.loads, lines), strict=True):
        order = np.argsort(-vectors @ vectors[row])[:3]
        assert found["query"] == stored["paths"][row]
        assert [match["path"] for match in found["matches"]] == stored["paths"][order].tolist()
        scores = [match["score"] for match in found["matches"]]
        assert scores == pytest.approx(vectors[order] @ vectors[row], abs=1e-5)
    assert page.read_text().count("<img") == 8
    assert "1.0000" in bier(*command, stored["paths"][5])


def test_another_models_gallery_is_refused(bier, finished_run, gallery, photos, tmp_path):
    np.savez(tmp_path / "other.npz", **{**np.load(gallery), "model_id": "another"})
    command = ["search", f"--model={finished_run}", f"--gallery={tmp_path}/other.npz", photos]
    assert "made by model another" in bier(*command, status=2)


def test_a_broken_image_is_named_and_does_not_cost_the_rest(
    bier, finished_run, photos, tmp_path, caplog
):
    folder = shutil.copytree(photos / "class 00", tmp_path / "photos")
    (folder / "2.png").write_bytes(b"\x89PNG cut short")
    printed = bier("embed", f"--model={finished_run}", f"--out={tmp_path}/out.npz", folder)
    stored = np.load(tmp_path / "out.npz")
    assert "1 broken" in printed
    assert str(folder / "2.png") in caplog.text
    assert len(stored["paths"]) == 5
    expected = bier_jax.load(finished_run).embed(stored["paths"])
    np.testing.assert_allclose(stored["embeddings"], expected, atol=1e-5)


def test_prepared_data_trains_to_the_same_result(bier, finished_run, photos, tmp_path):
    bier(
        "prepare",
        f"--config={tiny.__file__}",
        f"--config.data.root={photos}",
        f"--out={tmp_path}/data",
    )
    tiny.train(tmp_path / "data", tmp_path / "run")
    assert tiny.losses(tmp_path / "run") == tiny.losses(finished_run)


def test_the_cache_can_be_found_and_cleared(bier, tmp_path, monkeypatch):
    monkeypatch.setenv("BIER_CACHE", str(tmp_path))
    for kind in ("features", "datasets"):
        (files.cache_dir(kind) / "file").write_bytes(bytes(2_000_000))
    assert bier("cache").count("2.0 MB") == 2
    bier("cache", "--clear")
    assert [path.parent.name for path in tmp_path.rglob("file")] == ["datasets"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--config=configs/demo.py --config.train.step=1", "Did you mean 'train.steps'"),
        ("--config=configs/demo.py --config.loss.name=triplets", "Did you mean 'triplet'"),
        ("--config=configs/demo.py --config.loss.options.alfa=1", "Did you mean 'alpha'"),
        ("--config=configs/demo.py --config.loss.options.alpha=2,0", "must be a number"),
        (
            "--config=configs/demo.py --config.loss.name=arcface --config.loss.options.margin=28.6",
            "in radians",
        ),
        ("--config=configs/demo.py --processes=2", "together"),
        ("embed --model=nowhere --out=x.npz .", "Give a finished run"),
        ("embed --model={run}/../rnu --out=x.npz .", "holds no model"),
        ("embed --model={run} --out=photo.jpg .", ".npz"),
        ("embed --model={run} --learners=4 --out=x.npz .", "3 learner"),
        ("evaluate --embeddings=unlabelled.npz", "no labels"),
        ("evaluate --embeddings=one_class.npz", "one class"),
        ("report nowhere", "nowhere"),
    ],
)
def test_a_mistake_ends_with_status_2_and_its_cause(
    bier, finished_run, tmp_path, monkeypatch, words, message
):
    monkeypatch.chdir(tmp_path)
    np.savez("unlabelled.npz", embeddings=np.eye(3))
    np.savez("one_class.npz", embeddings=np.eye(3), labels=["holiday"] * 3)
    assert message in bier(*words.format(run=finished_run).split(), status=2)
