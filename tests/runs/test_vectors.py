"""An `.npz` of vectors and labels as a run's data."""

import json

import numpy as np
import onnxruntime
import pytest

import bier_jax
from bier_jax import UserError
from tests import tiny

FROZEN = {"model.frozen": True, "head.shrinkages": "0.1,0.5", "train.refit": "training"}
LABELS = np.arange(240) // 8


def signal_under_noise(seed):
    """Four of 16 dimensions tell the class, and the others are louder."""
    random = np.random.default_rng(seed)
    signal = random.normal(size=(30, 4))[LABELS] + random.normal(0, 0.02, (240, 4))
    return np.hstack([signal, random.normal(0, 5, (240, 12))])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    np.savez(folder / "theirs.npz", embeddings=signal_under_noise(0), labels=LABELS)
    changes = {"data.root": folder / "theirs.npz", "model.width": 8, "train.steps": 4}
    changes["effort"] = "none"  # As a comparison reads this config.
    bier_jax.train(bier_jax.load_config("configs/folder.py", changes), folder / "run")
    return folder / "run"


def test_features_as_a_file_give_the_figures_of_the_frozen_run(bier, photos, tmp_path):
    rows = [
        f"{path},{path.parent.name},{'test' if path.parent.name > 'class 15' else 'train'}"
        for path in sorted(photos.glob("*/*"))
    ]
    table, file = tmp_path / "table.csv", tmp_path / "features.npz"
    table.write_text("\n".join(["path,label,split", *rows]))
    bier("prepare", f"--config={tiny.__file__}", f"--config.data.root={table}", f"--out={file}")

    frozen, given = (tiny.train(root, tmp_path / root.stem, FROZEN) for root in (table, file))

    assert frozen["queries"] == 48
    assert given | {"data": None} == frozen | {"data": None}
    scored = json.loads(bier("evaluate", f"--embeddings={file}", "--json"))
    assert scored["map@r"] == pytest.approx(frozen["untrained"]["map@r"])


def test_a_head_learns_from_anyones_vectors_and_reports(bier, run):
    results = tiny.read(run, "results.json")
    assert results["untrained"]["recall@1"] < 0.5 and results["recall@1"] > 0.9
    assert f"{results['map@r']:.1%}" in (run / "report.html").read_text()
    assert f"{results['map@r']:.2%}" in bier("evaluate", f"--model={run}")


def test_new_vectors_are_mapped_alike_by_every_route(bier, run, tmp_path):
    new, out = signal_under_noise(1), tmp_path / "mapped.npz"
    np.savez(tmp_path / "new.npz", embeddings=new, labels=LABELS)
    model = bier_jax.load(run)
    outputs = np.split((new - model.model.head["mean"]) @ model.model.head["kernel"], [1], axis=1)
    shares = (1 / 3, 2 / 3)
    expected = np.hstack(
        [
            s**0.5 * x / np.linalg.norm(x, axis=1)[:, None]
            for s, x in zip(shares, outputs, strict=True)
        ]
    )
    bier("embed", f"--model={run}", f"--out={out}", tmp_path / "new.npz")
    bier("export", f"--model={run}", f"--out={tmp_path}/head.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "head.onnx")
    (exported,) = session.run(None, {session.get_inputs()[0].name: new.astype(np.float32)})
    for found in (
        model.embed(new),
        model.embed(tmp_path / "new.npz"),
        np.load(out)["embeddings"],
        exported,
    ):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert model.search(new[7], out, k=1)[0][0]["path"] == "7"
    lines = bier("search", f"--model={run}", f"--gallery={out}", "--json", tmp_path / "new.npz")
    assert json.loads(lines.splitlines()[7])["matches"][0]["path"] == "7"


def test_variants_are_compared_on_vectors(bier, run, tmp_path):
    rows = bier(
        *("compare", "--config=configs/folder.py", f"--workdir={tmp_path}", "--seeds=1", "--json"),
        *(f"--config.data.root={run.parent}/theirs.npz", "--config.train.steps=4"),
        *("--config.model.width=8", "--grid=model.learners=2,1"),
    )
    two, one = json.loads(rows)
    assert two["map@r"]["mean"] == tiny.read(run, "results.json")["map@r"]
    assert (len(two["learner_recall@1"]), one["learner_correlation"]) == (2, None)


def test_the_wrong_kind_of_input_is_named(bier, run, finished_run, photos, tmp_path):
    out = f"--out={tmp_path}/out.npz"
    assert "rows of 16" in bier("embed", f"--model={run}", out, photos, status=2)
    theirs = run.parent / "theirs.npz"
    assert "takes images" in bier("embed", f"--model={finished_run}", out, theirs, status=2)
    for wrong in (np.ones((2, 15)), np.full(16, np.nan), np.full(16, 1e300), "photo.jpg"):
        with pytest.raises(UserError, match="rows of 16 finite"):
            bier_jax.load(run).embed(wrong)


@pytest.mark.parametrize(
    ("arrays", "changes", "cause"),
    [
        ({"labels": np.where(LABELS, LABELS, np.nan)}, {}, "8 of the 240 labels"),
        ({"embeddings": np.full((240, 2), 1e300)}, {}, "not finite"),
        ({"split": np.full(240, "trian")}, {}, "'trian' is not train"),
        ({}, {"data.layout": "cars"}, "no `split` array"),
        ({}, {"model.backbone": "resnet18"}, "needs images as data"),
    ],
)
def test_a_file_that_cannot_be_trained_on_is_explained(tmp_path, arrays, changes, cause):
    np.savez(tmp_path / "v.npz", **{"embeddings": signal_under_noise(0), "labels": LABELS} | arrays)
    with pytest.raises(UserError, match=cause):
        tiny.train(tmp_path / "v.npz", tmp_path / "run", changes)


def test_mapped_vectors_never_replace_their_input(bier, run, tmp_path):
    file = tmp_path / "features.npz"
    np.savez(file, embeddings=signal_under_noise(1), model_id="theirs", format_version=2)
    before = file.read_bytes()
    assert "would be lost" in bier("embed", f"--model={run}", f"--out={file}", file, status=2)
    assert file.read_bytes() == before
