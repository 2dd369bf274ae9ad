"""The peer's two sources of batches: cached features, and image files through a DataLoader."""

import os

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

from benchmarks.peer.network import DEVICE, ON_GPU, Network, autocast

CENTRE = v2.Compose([v2.Resize(256, v2.InterpolationMode.BICUBIC), v2.CenterCrop(224)])


class Files(torch.utils.data.Dataset):
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, row):
        with Image.open(self.paths[row]) as image:
            image.draft("RGB", (512, 512))
            return self.transform(v2.functional.pil_to_tensor(image.convert("RGB")))


def load(paths, transform, batches, workers=None):
    workers = min(os.cpu_count() - 1, 14) if workers is None else workers
    loader = torch.utils.data.DataLoader(
        Files(paths, transform), batch_sampler=batches, num_workers=workers, pin_memory=ON_GPU
    )
    return (pixels.to(DEVICE, non_blocking=True) for pixels in loader)


@torch.inference_mode()
def embed_files(network, paths, batch_size=128, flip=False, precision="auto", workers=None):
    batches = np.split(np.arange(len(paths)), range(batch_size, len(paths), batch_size))
    found = []
    for pixels in load(paths, CENTRE, batches, workers):
        with autocast(precision):
            vectors = network(pixels).float()
            found.append(vectors + network(pixels.flip(3)) if flip else vectors)
    return torch.cat(found)


class Images:
    precision = "auto"

    def __init__(self, task, settings):
        self.paths, self.settings = task["paths"], settings

    def network(self, rows):
        return Network(**{key: self.settings[key] for key in ("backbone", "pooling", "stages")})

    def batches(self, rows):
        area = (self.settings["min_area"], 1.0)
        views = v2.Compose([v2.RandomResizedCrop(224, area), v2.RandomHorizontalFlip()])
        return load(self.paths, views, rows)

    def embed(self, network, rows):
        return embed_files(network, self.paths[rows], flip=self.settings["flip_average"])


class Head(torch.nn.Module):
    """A linear layer on standardised features, as our whitening starts from."""

    def __init__(self, features, dropout, bias):
        super().__init__()
        self.register_buffer("mean", features.mean(0))
        self.register_buffer("scale", (features.var(0) + 0.01 * features.var(0).mean()).rsqrt())
        self.dropout = torch.nn.Dropout(dropout)
        self.head = torch.nn.Linear(features.shape[1], 512, bias=bias, device=DEVICE)

    def forward(self, features):
        return self.head(self.dropout((features - self.mean) * self.scale))


class Features:
    precision = "float32"

    def __init__(self, task, settings):
        self.features, self.settings = torch.from_numpy(task["features"]).to(DEVICE), settings

    def network(self, rows):
        # Proxy-anchor wants all other classes' scores below 0, which takes a shared offset.
        bias = self.settings["loss"] == "proxy_anchor"
        return Head(self.features[rows], self.settings["dropout"], bias)

    def batches(self, rows):
        return (self.features[batch] for batch in torch.from_numpy(rows).to(DEVICE))

    @torch.inference_mode()
    def embed(self, network, rows):
        vectors = network.eval()(self.features[rows])
        network.train()
        return vectors
