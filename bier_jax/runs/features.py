"""A config's data as a file of its backbone's features, which a head can be trained on."""

from ml_collections import ConfigDict

from bier_jax import files, mesh
from bier_jax.config import with_changes
from bier_jax.data.duplicates import scored_records
from bier_jax.data.vectors import split_words
from bier_jax.metrics.embeddings import Embeddings, save_embeddings
from bier_jax.model.model import digest
from bier_jax.runs.plan import make_plan


def write_features(config: ConfigDict, out: files.PathLike) -> None:
    """Writes them as a head gets them: every pooling, not normalised, with the data's split."""
    plan = make_plan(with_changes(config, {"train.steps": 0}), mesh.Devices.local()).corpus
    corpus = plan.open()
    rows = corpus.survey.readable
    records, features = (
        scored_records(corpus.dataset, corpus.survey).take(rows),
        corpus.features(corpus.untrained, rows),
    )
    made_by = digest((), f"{corpus.identity} {config.model.pooling}")
    split = split_words(records.roles)
    save_embeddings(out, Embeddings.of(records, features, model_id=made_by, split=split))
