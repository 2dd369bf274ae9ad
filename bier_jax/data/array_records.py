"""Random access to a TFDS folder of ArrayRecord files, without TensorFlow or the network."""

import bisect
import importlib.util
import itertools
from typing import Any

from etils import epath

from bier_jax import files
from bier_jax.errors import UserError

# Other splits are mostly subsets of these, or have no labels.
_USUAL_SPLITS = ("train", "validation", "test")
_MEND = "Copy or prepare the data set again."


def require_array_record() -> None:
    """Stops with a clear message where TFDS would fail deep inside."""
    if importlib.util.find_spec("array_record") is None:
        raise UserError(
            "Prepared and TFDS data sets need the array-record package, which has no build for "
            "Windows. Use the image folder or table itself, or work under WSL. "
            "On other systems: pip install array-record"
        )


class ArrayRecords:
    """An `Archive` of the examples of a data set's splits, end to end."""

    def __init__(self, folder: epath.Path, identity: str = "") -> None:
        """`identity` joins the stamp, whose file times are only whole seconds."""
        require_array_record()
        import tensorflow_datasets as tfds
        from tensorflow_datasets.proto import tf_example_generated_pb2

        builder = tfds.builder_from_directory(folder)
        info = builder.info
        features = dict(info.features.items()) if hasattr(info.features, "items") else {}
        images = [key for key, kind in features.items() if isinstance(kind, tfds.features.Image)]
        if not images:
            raise UserError(f"The data set in {folder} has no image. Choose one that has.")
        self.folder = folder
        self.name: str = info.name
        self.features = sorted(features)
        self.splits = [name for name in _USUAL_SPLITS if name in info.splits] or sorted(info.splits)
        self.sizes: list[int] = [info.splits[name].num_examples for name in self.splits]
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        self._sources = [
            builder.as_data_source(name, deserialize_method=raw) for name in self.splits
        ]
        self._starts = [0, *itertools.accumulate(self.sizes)]
        self._image_key = "image" if "image" in images else images[0]
        # TFDS's own parser is Python, and would hold the GIL for longer than a small image takes.
        self._parse = tf_example_generated_pb2.Example.FromString
        shards = [path for name in self.splits for path in info.splits[name].filepaths]
        self._stamp = ascii((identity, list(map(_shard_stamp, shards))))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, row: int) -> bytes:
        return self._example(row)[self._image_key].bytes_list.value[0]

    def text(self, row: int, key: str) -> str:
        """The single integer or text that feature `key` has in this row."""
        feature = self._example(row)[key]
        values = [*map(str, feature.int64_list.value), *map(bytes.decode, feature.bytes_list.value)]
        if len(values) != 1:
            raise UserError(
                f"Example {row} in {self.folder} has {len(values)} values for '{key}'. "
                "Choose a data set with one integer or text label for each image."
            )
        return values[0]

    def stamp(self) -> str:
        return self._stamp

    def _example(self, row: int) -> Any:
        split = bisect.bisect_right(self._starts, row) - 1
        try:
            serialized = self._sources[split][row - self._starts[split]]
        except (RuntimeError, IndexError, ValueError) as error:
            raise UserError(
                f"Example {row} in {self.folder} is damaged: {error}. {_MEND}"
            ) from error
        return self._parse(serialized).features.feature


def _shard_stamp(shard: epath.Path) -> tuple[str, int, int]:
    if not shard.exists():
        raise UserError(f"{shard} is missing. {_MEND}")
    return str(shard), *files.status(shard)
