from PIL import Image

from bier_jax.report.comparison import plot_comparison


def test_twenty_rows_make_a_small_png_and_names_are_not_mathtext(tmp_path):
    rows = [
        {
            "name": f"$\\nonsense{{$ variant {number}",
            "recall@1": {"mean": 0.6 + number / 300, "interval": 0.004 if number % 3 else None},
            "map@r": {"mean": 0.2 - number / 500, "interval": 0.003},
        }
        for number in range(20)
    ]
    plot_comparison(rows, tmp_path / "plots" / "comparison.png")
    assert (tmp_path / "plots" / "comparison.png").stat().st_size < 100_000
    with Image.open(tmp_path / "plots" / "comparison.png") as image:
        assert image.format == "PNG"
