import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bier_jax.data.folds import make_folds, sample
from bier_jax.data.records import Dataset, make_records
from bier_jax.data.splits import make_splits
from bier_jax.data.survey import Survey


def split(sizes, clip=1):
    labels = np.repeat(np.arange(len(sizes)), sizes).astype(str)
    rows = np.arange(len(labels))
    records = make_records(rows.astype(str), labels, groups=(rows // clip).astype(str))
    survey = Survey({}, np.stack([rows, rows], axis=1).astype("<u8").view("u1"), "")
    return make_splits(Dataset(records, (1,), {}), survey, validation_share=0.2, seed=0)


@given(
    st.lists(st.integers(16, 24), min_size=2, max_size=30),
    st.integers(1, 2),
    st.sampled_from([16, 1000]),
)
def test_no_query_is_fitted_on_and_no_test_image_is_used(sizes, clip, most):
    splits = split([1, *sizes], clip)
    labels, groups = splits.records.labels, splits.records.groups
    folds = make_folds(splits, most=most, seed=0)
    assert len(folds) == 5 and not set(folds[0].fitted) & set(splits.validation.rows)
    for fold in folds:
        assert set(fold.gallery) <= set(fold.fitted) and len(fold.gallery) <= most
        assert not {*fold.fitted, *fold.queries} & set(splits.test_rows)
        fitted, asked = (
            {*zip(labels[r], groups[r], strict=True)} for r in (fold.fitted, fold.queries)
        )
        assert not fitted & asked
        # A query's class is in the gallery, or else wholly unknown to the model.
        assert not (set(labels[fold.queries]) - set(labels[fold.gallery])) & set(
            labels[fold.fitted]
        )


def test_every_class_is_new_in_one_fold():
    splits = split([6] * 40)
    labels = splits.records.labels
    folds = make_folds(splits, most=1000, seed=0)
    new = [name for f in folds for name in set(labels[f.queries]) - set(labels[f.fitted])]
    assert sorted(new) == sorted(set(labels[splits.before_test]))


def test_a_sample_has_four_of_a_class_from_different_groups_and_grows():
    records = split([12] * 30, clip=3).records
    small, large = (sample(records, np.arange(360), count) for count in (40, 200))
    assert np.unique(records.labels[small], return_counts=True)[1].tolist() == [4] * 10
    assert len(set(records.groups[small])) == 40
    assert set(small) < set(large) and len(set(records.labels[large])) == 30
