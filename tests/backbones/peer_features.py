"""The publishers' side of `test_parity.py`, which runs it in a Python that has PyTorch.

Usage: peer_features.py OUT published NAME PHOTO..., or peer_features.py OUT random. Each model
gets a folder in OUT, with an `.npz` of pixels and features for each image size.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
import transformers
from PIL import Image

VIT = {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
MLP = VIT | {"intermediate_size": 77}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 2, 1]}
# The name of each case, its class in transformers, and that class's config.
TRANSFORMERS = {
    "vit": ("ViTForImageClassification", MLP | {"qkv_bias": False}),
    "dinov2": ("Dinov2ForImageClassification", VIT | {"use_swiglu_ffn": True}),
    "registers": ("Dinov2WithRegistersModel", VIT),
    "dinov3": ("DINOv3ViTModel", MLP),
    "dinov3_plus": (
        "DINOv3ViTModel",
        MLP | {"num_register_tokens": 4, "use_gated_mlp": True, "hidden_act": "silu"},
    ),
    "clip": ("CLIPModel", {"vision_config": MLP, "text_config": TEXT, "projection_dim": 20}),
    "clip_tower": ("CLIPVisionModel", MLP | {"hidden_act": "gelu"}),
    "siglip": ("SiglipModel", {"vision_config": MLP, "text_config": TEXT}),
    "siglip_tower": ("SiglipVisionModel", MLP),
    "convnext": ("ConvNextForImageClassification", STAGES),
    "convnextv2": ("ConvNextV2Model", STAGES),
    "dinov3_convnext": ("DINOv3ConvNextModel", STAGES),
    "resnet": ("ResNetForImageClassification", STAGES | {"embedding_size": 8}),
    "resnet_basic": ("ResNetModel", STAGES | {"embedding_size": 8, "layer_type": "basic"}),
}
SMALL = {"depth": 2, "embed_dim": 64, "num_heads": 2, "img_size": 64}
NARROW = {"depths": (1, 1, 2, 1), "dims": (8, 16, 24, 32)}
TIMM = {
    "vit_base_patch16_224": SMALL | {"img_size": (64, 32)},
    "deit3_small_patch16_224": SMALL,
    "vit_base_patch16_clip_quickgelu_224": SMALL,
    "vit_huge_patch14_clip_224": {"depth": 1, "img_size": 56},
    "vit_base_patch16_siglip_224": SMALL,
    "vit_so400m_patch16_siglip_256": {"depth": 1, "img_size": 64},
    "vit_base_patch16_siglip_gap_224": SMALL,
    "vit_small_patch14_dinov2": SMALL,
    "vit_giant_patch14_reg4_dinov2": SMALL | {"embed_dim": 96},
    "vit_small_patch16_dinov3": SMALL,
    "vit_small_plus_patch16_dinov3_qkvb": SMALL | {"global_pool": "token"},
    "convnext_xxlarge": NARROW,
    "convnextv2_atto": NARROW,
    "wide_resnet50_2": {"layers": (1, 1, 1, 1)},
}


def save(folder, pixels, compute, mean, std):
    x = ((torch.tensor(pixels) / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)
    folder.mkdir(parents=True, exist_ok=True)
    name = "x".join(map(str, pixels.shape[1:3]))
    np.savez(folder / name, pixels=pixels, features=compute(x).flatten(1), mean=mean, std=std)


def usual_output(model):
    kind = model.config.model_type
    options = {"interpolate_pos_encoding": True} if kind.startswith(("vit", "clip", "sig")) else {}
    if kind in ("clip", "siglip"):
        return lambda x: model.get_image_features(x, **options).pooler_output
    base = model.base_model if hasattr(model, "classifier") else model
    if kind == "vit":
        return lambda x: base(x, **options).last_hidden_state[:, 0]
    return lambda x: base(x, **options).pooler_output


def resized(model, size):
    if hasattr(model, "set_input_size"):
        model.set_input_size(img_size=size)
    return model


def published(out, name, photos):
    """At the usual size through the publisher's own preprocessing, and on tall images."""
    images = [Image.open(photo).convert("RGB") for photo in photos]
    tall = np.stack([image.resize((112, 224)) for image in images])
    if name.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
        config = timm.data.resolve_model_data_config(model)
        mean, std = config["mean"], config["std"]
        prepare = timm.data.create_transform(**config, normalize=False)
        usual = np.stack([prepare(image).permute(1, 2, 0) for image in images])

        def compute(x):
            return resized(model, tuple(x.shape[2:]))(x)
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        compute = usual_output(transformers.AutoModel.from_pretrained(name).eval())
        mean, std = processor.image_mean, processor.image_std
        raw = processor(images, do_rescale=False, do_normalize=False, return_tensors="np")
        usual = raw["pixel_values"].transpose(0, 2, 3, 1).astype(np.uint8)
    for pixels in (usual, tall):
        save(out, pixels, compute, mean, std)


def randomise(model):
    """Leaves no bias at zero and no scale at one, where a mistake would not show."""
    for name, tensor in model.state_dict().items():
        if tensor.squeeze().ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5 if "weight" in name else 0.5)
        elif tensor.is_floating_point():
            is_shift = name.endswith(("bias", "running_mean"))
            tensor.normal_(0, 0.1) if is_shift else tensor.uniform_(0.5, 1.5)
    return model.eval()


def random_models(out):
    def noise(size):
        return np.random.default_rng(0).integers(0, 256, (2, *size, 3), np.uint8)

    for name, (class_name, options) in TRANSFORMERS.items():
        kind = getattr(transformers, class_name)
        model = randomise(kind(kind.config_class(**options)))
        model.save_pretrained(out / name, max_shard_size="100KB")
        torch.save(model.state_dict(), out / name / "state.pth")
        for size in ((32, 32), (24, 56) if "conv" not in name else (75, 40)):
            save(out / name, noise(size), usual_output(model), (0.5,) * 3, (0.25,) * 3)
    for name, options in TIMM.items():
        model = randomise(timm.create_model(name, **options))
        timm.models._hub.save_for_hf(model, out / name, model_args=options, safe_serialization=True)
        model.reset_classifier(0)
        size = (112, 42) if "patch14" in name else (96, 48)
        save(out / name, noise(size), resized(model, size), (0.5,) * 3, (0.25,) * 3)

    model = randomise(torchvision.models.GoogLeNet(transform_input=True, init_weights=False))
    (out / "googlenet").mkdir()
    torch.save(model.state_dict(), out / "googlenet/archive.pth")
    torch.save(model.state_dict(), out / "googlenet/old.pth", _use_new_zipfile_serialization=False)
    model.fc = torch.nn.Identity()
    save(out / "googlenet", noise((100, 75)), model, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    if sys.argv[2] == "random":
        random_models(Path(sys.argv[1]))
    else:
        published(Path(sys.argv[1]), sys.argv[3], sys.argv[4:])
