"""The peer's backbones, from timm."""

import timm
import torch
from torch.nn.functional import layer_norm

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
TIMM_NAMES = {"facebook/dinov2-small": "vit_small_patch14_dinov2.lvd142m"}
torch.backends.cudnn.benchmark = True


def autocast(precision="auto"):
    fast = ON_GPU or torch.cpu._is_avx512_bf16_supported()
    wanted = fast if precision == "auto" else precision == "bfloat16"
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=wanted)


def wait():
    if ON_GPU:
        torch.cuda.synchronize()


class Network(torch.nn.Module):
    """uint8 images to vectors: a backbone with frozen BatchNorm, its pooling and a linear head.

    The head of a ResNet also gets the GeM pooling of each of `stages`.
    """

    def __init__(self, backbone, *, pretrained=True, pooling="avg", stages=(), width=512, size=224):
        super().__init__()
        backbone = TIMM_NAMES.get(backbone, backbone.removeprefix("timm/"))
        self.is_transformer, self.pooling = "vit" in backbone, pooling
        sized = {"img_size": size} if self.is_transformer else {}
        self.trunk = timm.create_model(backbone, pretrained=pretrained, num_classes=0, **sized)
        self.stages = list(stages)
        earlier = sum(self.trunk.feature_info[stage]["num_chs"] for stage in stages)
        features = self.trunk.num_features + earlier
        self.head = torch.nn.Linear(features, width) if width else torch.nn.Identity()
        for name, values in (("mean", (0.485, 0.456, 0.406)), ("std", (0.229, 0.224, 0.225))):
            self.register_buffer(name, 255 * torch.tensor(values).view(1, 3, 1, 1))
        for module in self.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.requires_grad_(False)
        # Nothing here is random, so evaluation mode only keeps BatchNorm's statistics fixed.
        self.to(DEVICE, memory_format=torch.channels_last).eval()

    def forward(self, pixels):
        x = ((pixels - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        if self.is_transformer:
            return self.head(self.trunk.forward_features(x)[:, 0])
        if not self.stages:
            return self.head(self._pool(self.trunk.forward_features(x)))
        last, earlier = self.trunk.forward_intermediates(x, self.stages)
        parts = [self._pool(last), *map(_generalised_mean, earlier)]
        # The stages differ in scale, and a random head would see only the largest.
        return self.head(torch.cat([layer_norm(part, part.shape[1:]) for part in parts], 1))

    def _pool(self, x):
        pooled = x.mean((2, 3))
        return pooled + x.amax((2, 3)) if self.pooling == "max+avg" else pooled


def _generalised_mean(x):
    return x.float().clamp(min=1e-6).pow(3).mean((2, 3)).pow(1 / 3)
