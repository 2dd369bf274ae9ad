"""The rows of the speed table: what each side runs, and on what."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.sides import peer_settings, write_task
from bier_jax import load_config

RESNET, DINO = "timm/resnet50.tv_in1k", "facebook/dinov2-small"
A_BIER = {"model.learners": 3, "loss.rule": "released", "diversity.auxiliary": "adversarial"}


class Row(NamedTuple):
    name: str
    ours: tuple  # A job and its options.
    others: dict
    units: int = 1  # The steps or calls in one timing.
    repeats: bool = True  # If not, the first call is the measurement.
    fastest_only: bool = True


def write_vectors(file, count, width, per_class):
    """Noisy class centres, with a Recall@1 like a trained model's at the default size."""
    random = np.random.default_rng(0)
    labels = random.permutation(np.arange(count) * max(2, round(count / per_class)) // count)
    centres = random.standard_normal((labels.max() + 1, width), np.float32)
    noise = 2.3 * (width / 512) ** 0.25 * random.standard_normal((count, width), np.float32)
    np.savez(file, embeddings=centres[labels] + noise, labels=labels)
    return str(file)


def _scoring(scratch, count, width, per_class, searches=("own", "faiss")):
    file = write_vectors(scratch / "vectors.npz", count, width, per_class)
    peers = {f"PML, {s} search": ("peer.jobs.score", {"file": file, "search": s}) for s in searches}
    return f"{count:,} x {width}, classes of {per_class:.0f}", file, peers


def scoring(args, scratch):
    title, file, peers = _scoring(scratch, 2000 if args.small else 60_502, 512, 5.35)
    command = {"arguments": ["evaluate", f"--embeddings={file}", "--json"]}
    yield Row(f"`bier evaluate`, whole process, {title}", ("jobs.command", command), peers)


def scoring_shapes(args, scratch):
    shapes = [(1000, 512, 5), (20_000, 64, 2), (10_000, 2048, 80), (10_000, 512, 2000)]
    for shape in shapes[: 1 if args.small else None]:
        title, file, peers = _scoring(scratch, *shape)
        yield Row(f"`retrieval_metrics`, {title}", ("jobs.score", {"file": file}), peers)


def gpu_scoring(args, scratch):
    title, file, peers = _scoring(scratch, 2000 if args.small else 60_502, 512, 5.35, ["own"])
    yield Row(f"`retrieval_metrics`, {title}", ("jobs.score", {"file": file}), peers)


def losses(args, scratch):
    names = ("multi_similarity", "contrastive", "triplet", "supervised_contrastive", "proxy_anchor")
    for name in names:
        for size, calls in [(128, 200), (1024, 5), (4096, 1)][: 1 if args.small else None]:
            options = {"name": name, "batch_size": size, "calls": calls}
            peer = {"PML": ("peer.jobs.loss", options)}
            yield Row(f"{name} and gradient, batch {size}", ("jobs.loss", options), peer, calls)


def cpu_step(args, scratch):
    for precision in ("float32", "bfloat16"):
        size = 4 if args.small else 32
        options = {"backbone": "resnet18", "batch_size": size, "steps": 1, "precision": precision}
        peer = {"PyTorch": ("peer.jobs.step", options)}
        yield Row(f"ResNet-18 step, batch {size}, {precision}", ("jobs.step", options), peer)


def gpu_step(args, scratch):
    size, steps = (4, 1) if args.small else (128, 20)
    for backbone in ("resnet50", DINO):
        options = {"backbone": backbone, "batch_size": size, "steps": steps}
        others = {"eager": ("peer.jobs.step", options)}
        if not args.small:
            others["torch.compile"] = ("peer.jobs.step", options | {"compiled": True})
        if backbone == "resnet50":
            others["our A-BIER step"] = ("jobs.step", options | {"changes": A_BIER})
        title = f"{backbone} step, batch {size}"
        yield Row(title, ("jobs.step", options), others, steps, fastest_only=False)


def embed(args, scratch):
    """The photos as they are, and some enlarged to 12 megapixels."""
    large = scratch / "large"
    large.mkdir()
    photos = sorted(Path(args.photos).rglob("*.jpg"))
    for number, photo in enumerate(photos[: 2 if args.small else 100]):
        Image.open(photo).resize((4000, 3000)).save(large / f"{number}.jpg", quality=90)
    folders = {f"{len(photos)} photos": args.photos, "100 photos of 12 MP": str(large)}
    for backbone in (RESNET, DINO):
        for title, folder in folders.items():
            words = ["embed", f"--model={backbone}", "--out={}/vectors.npz", folder]
            words.append(f"--precision={args.precision}")
            peer = {"backbone": backbone, "folder": folder, "out": str(scratch / "peer.npz")}
            yield Row(
                f"`bier embed`, whole process, {backbone}, {title}",
                ("jobs.command", {"arguments": words}),
                {"timm": ("peer.jobs.embed", peer)},
            )


def head(args, scratch):
    """Each side runs the settings that tuning found. Our start already passes the peer's best."""
    changes = {"data.root": args.cars, "train.steps": 1, "head.shrinkages": "0.1"}
    config = load_config("configs/cars_cpu.py", changes)
    tuned = {"loss": "supervised_contrastive", "head_learning_rate": 9e-4, "steps": 1200}
    settings = peer_settings(config, score_test=False, **tuned)
    peer = {"file": write_task(config, scratch / "task.npz"), "settings": settings}
    ours, others = ("jobs.head", {"changes": changes}), {"PML": ("peer.jobs.head", peer)}
    yield Row("head on cached features, to the peer's best validation score", ours, others)


def whole_run(args, scratch):
    """From JPEG files to the score, with empty caches, so compilation is inside the figure."""
    steps = 2 if args.small else args.steps
    changes = {"data.root": args.cars, "train.steps": steps, "train.refit": "none"}
    changes |= {"train.batch_size": 8} if args.small else {}
    config = load_config("configs/cars.py", changes)
    words = [f"--config.{key}={value}" for key, value in changes.items()]
    words = ["train", "--config=configs/cars.py", "--workdir={}/run", "--json", *words]
    peer = {"file": write_task(config, scratch / "task.npz"), "settings": peer_settings(config)}
    yield Row(
        f"Cars, ResNet-50, {steps:,} steps, files to score",
        ("jobs.command", {"arguments": words, "cold": True}),
        {"eager": ("peer.train.trials", peer)},
        repeats=False,
    )


ROWS = {
    rows.__name__: rows
    for rows in (
        *(scoring, scoring_shapes, losses, head, cpu_step, embed),
        *(gpu_step, gpu_scoring, whole_run),
    )
}
