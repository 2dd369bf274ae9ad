"""An exported model without JAX: python feed_onnx.py model.onnx RUN/model/config.json IMAGE"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
settings = json.loads(Path(sys.argv[2]).read_text())
_, height, width, _ = session.get_inputs()[0].shape
resample = Image.Resampling[settings["resample"].upper()]
fit = {"crop": ImageOps.fit, "stretch": Image.Image.resize}[settings["fit"]]

with Image.open(sys.argv[3]) as photo:
    image = fit(ImageOps.exif_transpose(photo).convert("RGB"), (width, height), resample)
(vectors,) = session.run(None, {"images": np.asarray(image)[None]})
print(vectors[0])
