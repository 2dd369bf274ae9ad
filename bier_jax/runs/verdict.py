"""A few plain sentences on what a run chose, what that gained, and what to do next."""

from collections.abc import Iterator, Mapping
from typing import Any

from bier_jax.model.extractor import ImageExtractor
from bier_jax.runs.folder import Record
from bier_jax.training.judge import Candidate

_SPLITS = {
    "by class": "of classes that training never saw (the split is by class)",
    "by image": "of the data's own classes (the split is by image)",
}


def verdict(
    results: Mapping[str, Any],
    record: Record,
    findings: Mapping[str, Any],
    *,
    final: Candidate,
    scored: Candidate,
    floor: Candidate,
) -> list[str]:
    assert record.scouting
    how = "with no training"
    if final.step is not None:
        is_tuned = final.step and record.scouting.floor and not record.settings["model.frozen"]
        how = f"{'fine-tuned' if is_tuned else 'with a head fitted'} on {_images(final)}"
    width = sum(final.model.group_sizes)
    lines = [f"The model is {_backbone(final)}, {how}, in {width} dimensions."]
    lines += record.scouting.reasons
    if final.step is None and record.steps and "validation" in results:
        lines.append("In the end, no trained model was clearly better than the backbone alone.")
    if "gain" in results:
        lines += _figures(results, scored, floor)
    return [*lines, *_advice(results, findings)]


def _backbone(candidate: Candidate) -> str:
    if not isinstance(extractor := candidate.model.extractor, ImageExtractor):
        return "the given vectors"
    backbone, (height, width) = extractor.backbone, extractor.backbone.size
    part = "all" if backbone.fit != "crop" and backbone.size == backbone.resize else "the centre"
    return f"{backbone.name} on {part} of a photo at {height} x {width} px"


def _images(candidate: Candidate) -> str:
    assert candidate.model.trained_on is not None
    return f"{len(candidate.model.trained_on):,} images"


def _figures(results: Mapping[str, Any], scored: Candidate, floor: Candidate) -> Iterator[str]:
    test = f"On {results['queries']:,.0f} test images {_SPLITS[results['data']['split']]}"
    if scored.step is None:
        yield f"{test}, Recall@1 is {results['recall@1']:.1%} and MAP@R {results['map@r']:.1%}."
        return
    recall, precision = (
        f"{results[key]:.1%} ({_points(**results['gain'][key])})" for key in ("recall@1", "map@r")
    )
    yield (
        f"{test}, Recall@1 is {recall} and MAP@R {precision}. The gains are over "
        f"{_backbone(floor)}, with 95% intervals over the queries."
    )
    if results["refit"] == "all":
        yield (
            "Those figures are of an earlier fit, on {images:,} images of {classes:,} classes, "
            "since the saved model has learnt from the test images too."
        ).format_map(results["first_fit"])


def _points(mean: float, interval: float | None) -> str:
    noise = "" if interval is None else f" +/- {100 * interval:.1f}"
    return f"{100 * mean:+.1f}{noise} points"


def _advice(results: Mapping[str, Any], findings: Mapping[str, Any]) -> Iterator[str]:
    copies, doubted = findings["duplicates"], findings["mislabelled"]
    if copies or doubted:
        across = sum(pair["across_split"] for pair in copies)
        yield (
            f"Near-duplicates: {len(copies):,}, with {across:,} across the split. Doubtful labels: "
            f"{len(doubted):,}. Look through suspects.csv, mend what is wrong, and train again."
        )
    if results["kept"] == "backbone":
        yield "The model is ready to use. Training gains more with more classes and images."
