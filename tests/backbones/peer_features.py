"""Computes the publishers' features. `test_parity.py` runs it in a Python that has PyTorch.

Usage: peer_features.py FOLDER NAME, which reads FOLDER/pixels.npy and writes FOLDER/features.npy.
"""

import sys
from pathlib import Path

import numpy as np
import torch


def normalise(pixels, mean, std):
    return ((pixels / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)


def from_timm(name, pixels, folder):
    import timm

    model = timm.create_model(name.removeprefix("timm/"), pretrained=True, num_classes=0).eval()
    return model(normalise(pixels, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))


def from_transformers(name, pixels, folder):
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).eval()
    x = normalise(pixels, processor.image_mean, processor.image_std)
    return model(x).last_hidden_state[:, 0]


def from_torchvision(name, pixels, folder):
    """A random GoogLeNet, set up like the published one, and saved in both containers."""
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.GoogLeNet(transform_input=True, init_weights=False).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            # Keeps the image's part of the signal from fading behind the biases.
            torch.nn.init.kaiming_normal_(module.weight)
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight, module.running_var):
                tensor.uniform_(0.5, 1.5)
            for tensor in (module.bias, module.running_mean):
                tensor.normal_(0, 0.1)
    torch.save(model.state_dict(), folder / "archive.pth")
    torch.save(model.state_dict(), folder / "stream.pth", _use_new_zipfile_serialization=False)
    model.fc = torch.nn.Identity()
    return model(normalise(pixels, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))


if __name__ == "__main__":
    folder, name = Path(sys.argv[1]), sys.argv[2]
    sources = {"timm": from_timm, "googlenet": from_torchvision}
    source = sources.get(name.partition("/")[0], from_transformers)
    with torch.no_grad():
        features = source(name, torch.from_numpy(np.load(folder / "pixels.npy")), folder)
    np.save(folder / "features.npy", features.numpy())
