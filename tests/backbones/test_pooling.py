import numpy as np
import pytest

from bier_jax.backbones.pooling import pool

# Two positions of two channels, as a map and as tokens behind a class token.
MAP = np.array([[[[1, -2], [3, 4]]]], np.float32)
TOKENS = np.array([[[7, 8], [1, -2], [3, 4]]], np.float32)


@pytest.mark.parametrize("output", [MAP, TOKENS])
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("avg", [2, 1]),
        ("max", [3, 4]),
        ("max+avg", [5, 5]),
        ("gem", np.cbrt([(1 + 27) / 2, (0 + 64) / 2])),
        ("flat", [1, -2, 3, 4]),
    ],
)
def test_positions_are_reduced_without_the_class_token(output, kind, expected):
    np.testing.assert_allclose(pool([output], kind), [expected], rtol=1e-6)


def test_auto_suits_the_output_and_the_last_block_is_the_default():
    outputs = [MAP, np.array([[5.0, 6.0]]), TOKENS]
    found = [pool(outputs, entry)[0].tolist() for entry in ("auto@0", "auto@1", "auto", "cls")]
    assert found == [[2, 1], [5, 6], [7, 8], [7, 8]]
