import base64
import html.parser
import io
import json
import shutil

import numpy as np
import pytest
from etils import epath
from PIL import Image

from bier_jax.audit.findings import examine
from bier_jax.data.records import make_records
from bier_jax.errors import UserError
from bier_jax.metrics.embeddings import Embeddings, save_embeddings
from bier_jax.metrics.retrieval import retrieval_metrics
from bier_jax.metrics.scoring import score
from bier_jax.report.page import write_report, write_run_page
from bier_jax.report.search_page import write_search_page
from bier_jax.runs.folder import Run

MARKUP = "<b onclick=\"x\">$\\frac$ & 'é'"
COLOURS = {MARKUP: (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def attribute(self, name):
        return [attributes[name] for _, attributes in self.elements if name in attributes]

    def photos(self):
        """The path and the centre pixel of every thumbnail."""
        images = [values for tag, values in self.elements if tag == "img"]
        return [
            (image["alt"], Image.open(io.BytesIO(base64.b64decode(data))).getpixel((88, 88)))
            for image in images
            if (data := image["src"].partition("data:image/jpeg;base64,")[2])
        ]


def write_images(root):
    paths, labels = [], []
    for label, colour in COLOURS.items():
        (root / label).mkdir(parents=True)
        for number in range(4):
            paths.append(str(root / label / f"{number}.png"))
            labels.append(label)
            Image.new("RGB", (20, 12), colour).save(paths[-1])
    return np.array(paths), np.array(labels)


def write_run(folder, data, results, queries, **config):
    record = {"config": {"seed": 0, "data": data, **config}, "versions": {"jax": "0.10.2"}}
    record |= {"format_version": 1, "data_id": "", "weights_id": "", "steps": 3}
    save_embeddings(folder / "embeddings.npz", queries)
    (folder / "config.json").write_text(json.dumps(record))
    (folder / "results.json").write_text(json.dumps(results))


@pytest.fixture
def bare_run(tmp_path):
    """A collapsed model with one learner, a separate gallery, and no log."""
    paths, labels = write_images(tmp_path / "data")
    queries, gallery = (Embeddings(np.ones((6, 4)), labels[i::2], paths[i::2]) for i in (0, 1))
    results = retrieval_metrics(
        queries.vectors, queries.labels, gallery=gallery.vectors, gallery_labels=gallery.labels
    )
    results["data"] = {"test_images": 12}
    write_run(
        tmp_path / "run", {"layout": "folder", "root": str(tmp_path / "data")}, results, queries
    )
    save_embeddings(tmp_path / "run" / "gallery.npz", gallery)
    return tmp_path / "run"


@pytest.fixture(scope="module")
def full_page(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    paths, labels = write_images(root / "data")
    vectors, sizes = np.random.default_rng(0).normal(size=(12, 8)), (3, 5)
    results = {
        **score(Embeddings(vectors, labels, group_sizes=sizes), None, per_learner=True),
        "recall@1": 0.625,
        "untrained": {"recall@1": 0.5},
        "best_step": 2,
        "verdict": ["The head was kept.", MARKUP],
        "data": {"broken": [f"{MARKUP}{number}" for number in range(500)]},
    }
    data = {"layout": "folder", "root": str(root / "data")}
    write_run(root / "run", data, results, Embeddings(vectors, labels, paths, group_sizes=sizes))
    history = [
        {"step": 1, "loss": 2.0, "images_per_second": 1234.0},
        {"step": 2, "validation/recall@1": 0.5, "validation/learner_correlation": None},
        {"step": 3, "phase": "refit", "loss": 1.0},
    ]
    lines = "".join(f"{json.dumps(line)}\n" for line in history)
    (root / "run" / "metrics.jsonl").write_text(lines + '{"step": 4, "lo')
    return Page(write_report(root / "run"))


def test_headlines_stand_beside_the_untrained_models(full_page):
    assert "Recall@1 62.5% +12.5 points from 50.0% untrained" in full_page.text


def test_there_is_a_chart_for_everything_logged(full_page):
    charts = {alt[7:] for alt in full_page.attribute("alt") if alt.startswith("Chart: ")}
    assert charts == {
        *("Recall@K", "Scores of pairs", "Learners and ensemble", "Accuracy against width"),
        *("Correlation of dimensions", "Loss", "Validation"),
    }


def test_the_page_refers_to_nothing_outside_itself(full_page):
    assert {source[:5] for source in full_page.attribute("src")} == {"data:"}
    assert not full_page.attribute("href")


def test_names_and_labels_stay_text(full_page):
    assert MARKUP in full_page.text
    assert any(MARKUP in title for title in full_page.attribute("title"))
    assert not full_page.attribute("onclick")


def test_long_lists_are_cut(full_page):
    assert "and 480 more" in full_page.text


def test_each_picture_is_the_image_that_it_is_named_as(full_page):
    assert len(full_page.photos()) == len(full_page.attribute("title")) > 0
    for path, pixel in full_page.photos():
        assert pixel == pytest.approx(COLOURS[path.split("/")[-2]], abs=8)


def test_a_bare_run_takes_its_results_from_the_gallery(bare_run):
    page = Page(write_report(bare_run))
    assert "Recall@1 0.0%" in page.text
    assert "logged no training steps" in page.text
    figures = [values for tag, values in page.elements if tag == "figure" and "title" in values]
    is_query = {(figure["title"][-5], "query" in figure["class"]) for figure in figures}
    assert is_query == {("0", True), ("2", True), ("1", False), ("3", False)}


@pytest.mark.parametrize("gone", ["data", "data/green"])
def test_moved_data_gives_names_in_place_of_pictures(bare_run, gone):
    shutil.rmtree(bare_run.parent / gone)
    page = Page(write_report(bare_run))
    assert "names stand in for pictures" in page.text
    assert "green/1.png" in page.text
    assert bare_run.parent.name not in (bare_run / "report.html").read_text()
    assert bool(page.photos()) == (gone != "data")


def test_an_unfinished_run_is_refused(bare_run):
    (bare_run / "results.json").write_text("{")
    with pytest.raises(UserError, match=r"results\.json is damaged"):
        write_report(bare_run)
    (bare_run / "results.json").unlink()
    with pytest.raises(UserError, match="holds no finished run"):
        write_report(bare_run)


def test_search_page_shows_pictures_scores_and_names_as_text(tmp_path):
    paths, _ = write_images(tmp_path)
    not_utf8 = str(tmp_path / "gone\udcff.jpg")
    matches = [{"path": paths[4], "score": 0.875}, {"path": not_utf8, "score": 0.0}]
    write_search_page(tmp_path / "found.html", [{"query": paths[0], "matches": matches}])
    page = Page(tmp_path / "found.html")
    assert [path for path, _ in page.photos()] == [f"{MARKUP}/0.png", "green/0.png"]
    assert str(tmp_path) not in (tmp_path / "found.html").read_text()
    for text in (MARKUP, "0.875", "0.000", "gone\\udcff.jpg", "1 of the pictures"):
        assert text in page.text
    assert not page.attribute("onclick")


def test_a_report_holds_paths_from_the_datas_root_only(tmp_path):
    root = tmp_path / "secret place" / "data"
    paths, labels = write_images(root)
    found = Embeddings(np.eye(12), labels, paths)
    notes = {
        "broken_images": [f"{root}/deep/red/9.png"],
        "identical_files": {"examples": [[paths[4], "/secret/other place/twin.png"]]},
        "not_original": f"See https://example.org/a/b, not '{tmp_path}/secret place/notes.txt'.",
        "/secret/key": "gs://secret/bucket/file",
    }
    data, model = {"layout": "folder", "root": str(root)}, {"weights": "/secret/my weights/w.pth"}
    write_run(tmp_path / "run", data, score(found, None) | {"data": notes}, found, model=model)
    page = write_report(tmp_path / "run")
    assert "secret" not in page.read_text()
    assert tmp_path.name not in page.read_text()
    for kept in ("[deep/red/9.png]", "[green/0.png, twin.png]", "w.pth", "example.org/a/b"):
        assert kept in Page(page).text


@pytest.mark.parametrize("names", ["none", "not files", "files"])
def test_a_run_on_vectors_shows_what_it_has_without_a_notice(tmp_path, names):
    _, labels = write_images(tmp_path / "data")
    files = np.array([f"{label}/{row % 4}.png" for row, label in enumerate(labels)])
    paths = {"none": None, "not files": np.arange(100, 112), "files": files}[names]
    found = Embeddings(np.eye(12), labels, paths)
    data = {"layout": "folder", "root": str(tmp_path / "data" / "vectors.npz")}
    write_run(tmp_path / "run", data, score(found, None), found)
    page = Page(write_report(tmp_path / "run"))
    assert "notice" not in page.attribute("class")
    expected = {f"row {row}" for row in range(12)} if paths is None else set(map(str, paths))
    assert set() < set(page.attribute("title")) <= expected
    assert len(page.photos()) == (len(page.attribute("title")) if names == "files" else 0)


def test_the_verdict_comes_before_all_figures(full_page):
    assert f"BIER report run The head was kept. {MARKUP} 12 test queries" in full_page.text


def untested_page(folder, records, features):
    parts = np.resize(["train", "train", "test"], len(records))
    findings = json.loads(json.dumps(examine(records, features, parts)))
    data = {"layout": "folder", "root": str(folder / "data"), "crop_to_box": False}
    results = {"verdict": ["There is too little data to test."], "data": {"images": len(records)}}
    run = Run(epath.Path(folder), {"data": data}, {}, [], results, None, None, findings)
    return Page(write_run_page(run))


@pytest.fixture
def spoilt(tmp_path):
    """Ten photos a class, each twice. Two red ones are labelled green."""
    paths, labels = [], np.repeat(list(COLOURS), 20)
    for row, label in enumerate(labels):
        (tmp_path / "data" / label).mkdir(parents=True, exist_ok=True)
        paths.append(str(tmp_path / "data" / label / f"{row}.png"))
        Image.new("RGB", (20 + row // 2, 12), COLOURS[label]).save(paths[-1])
    features = np.repeat(np.eye(3, 16), 20, axis=0)
    features += 0.05 * np.random.default_rng(0).normal(size=(30, 16)).repeat(2, axis=0)
    labels[:2] = "green"
    return make_records(paths, labels), features


def test_a_run_without_a_test_shows_its_verdict_and_findings(tmp_path, spoilt):
    page = untested_page(tmp_path, *spoilt)
    for text in (
        "There is too little data to test.",
        f"green and {MARKUP}: 2 of their 40 photos",
        "among all 60 images: 30. Across the split, where they can flatter the scores: 20.",
        "The first 18 are shown, and 12 more are in suspects.csv.",
        f"Labelled green, but looks like {MARKUP}",
        "Details",
    ):
        assert text in page.text
    assert page.text.count("Identical, across the split") == 18
    assert "Recall" not in page.text
    assert not page.attribute("onclick")
    assert tmp_path.name + "/" not in (tmp_path / "report.html").read_text()
    assert len(page.photos()) == 2 * 2 + 18 * 2 + 2 * 7
    for path, pixel in page.photos():
        assert pixel == pytest.approx(COLOURS[path.split("/")[-2]], abs=8)


def test_one_image_has_a_report_that_says_what_could_not_be_judged(tmp_path, spoilt):
    records, features = spoilt
    page = untested_page(tmp_path, records.take([0]), features[:1])
    assert "The labels could not be judged. That needs two classes" in page.text
    assert "notice" not in page.attribute("class")
