"""The publishers' models in NumPy, over their own tensor names, which are drawn as they are read.

A forward pass thus leaves behind the checkpoint that it ran. Images are NHWC.
"""

import json

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from safetensors.numpy import save_file
from scipy.special import erf, expit, softmax

WIDTH, HEADS, HIDDEN, PATCH = 16, 2, 22, 4
# Halving samples midway between pixels, where Keys' kernel with a = -0.75 has the taps
# (-3, 19, 19, -3) / 32. The tap beyond the edge falls on the edge.
HALVE = np.array([[16, 19, -3, 0], [0, -3, 19, 16]]) / 32


def gelu(x):
    return x * (1 + erf(x / np.sqrt(2))) / 2


def gelu_tanh(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def relu(x):
    return np.maximum(x, 0)


def windows(x, size, stride, pad, fill=0):
    x = np.pad(x, ((0, 0), pad, pad, (0, 0)), constant_values=fill)
    return sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]


def max_pool(x, size, stride, pad):
    return windows(x, size, stride, pad, fill=-np.inf).max((-2, -1))


def attention(query, key, value, turn=lambda x: x):
    query, key, value = (x.reshape(*x.shape[:2], HEADS, -1) for x in (query, key, value))
    logits = np.einsum("bqhd,bkhd->bhqk", turn(query), turn(key)) / np.sqrt(WIDTH // HEADS)
    return np.einsum("bhqk,bkhd->bqhd", softmax(logits, -1), value).reshape(len(query), -1, WIDTH)


class Net:
    def __init__(self, dtype=np.float32):
        self.tensors, self.dtype, self.random = {}, dtype, np.random.default_rng(0)

    def save(self, folder, config, processor=None):
        folder.mkdir(parents=True, exist_ok=True)
        save_file(self.tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        if processor:
            (folder / "preprocessor_config.json").write_text(json.dumps(processor))
        return str(folder)

    def tensor(self, name, *shape, centre=0, spread=0.5):
        drawn = centre + spread * self.random.uniform(-1, 1, shape)
        return self.tensors.setdefault(name, drawn.astype(self.dtype)).astype(float)

    def linear(self, name, x, width, bias=True):
        y = x @ self.tensor(f"{name}.weight", width, x.shape[-1]).T
        return y + self.tensor(f"{name}.bias", width) if bias else y

    def norm(self, name, x, epsilon):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        gain = self.tensor(f"{name}.weight", x.shape[-1], centre=1)
        return x * gain + self.tensor(f"{name}.bias", x.shape[-1])

    def conv(self, name, x, width, size, *, stride=1, pad=0, bias=False):
        spread = (6 / (x.shape[-1] * size**2)) ** 0.5
        kernel = self.tensor(f"{name}.weight", width, x.shape[-1], size, size, spread=spread)
        y = np.tensordot(windows(x, size, stride, (pad, pad)), kernel, ((3, 4, 5), (1, 2, 3)))
        return y + self.tensor(f"{name}.bias", width) if bias else y

    def conv_norm(self, names, x, width, size, *, stride=1, epsilon=1e-5):
        conv, norm = names
        x = self.conv(conv, x, width, size, stride=stride, pad=size // 2)
        gain, var = (self.tensor(f"{norm}.{n}", width, centre=1) for n in ("weight", "running_var"))
        bias, mean = (self.tensor(f"{norm}.{n}", width) for n in ("bias", "running_mean"))
        self.tensors[f"{norm}.num_batches_tracked"] = np.array(1)
        return (x - mean) / np.sqrt(var + epsilon) * gain + bias

    def patches(self, name, x, bias=True):
        return self.conv(name, x, WIDTH, PATCH, stride=PATCH, bias=bias).reshape(len(x), -1, WIDTH)

    def prepend(self, name, x, *shape):
        tokens = self.tensor(name, *shape).reshape(1, -1, WIDTH)
        return np.concatenate([tokens.repeat(len(x), 0), x], 1)

    def positions(self, name, *shape, antialias=False):
        """Stored for 4 by 4 patches, and given for 4 by 2."""
        table = self.tensor(name, *shape).reshape(-1, WIDTH)
        grid = table[-16:].reshape(4, 4, WIDTH)
        narrow = HALVE @ grid
        if antialias:
            planes = map(Image.fromarray, grid.transpose(2, 0, 1).astype(np.float32))
            narrow = np.stack([p.resize((2, 4), Image.Resampling.BICUBIC) for p in planes], -1)
        return np.concatenate([table[:-16], narrow.reshape(8, WIDTH)])

    def mlp(self, x, first, second, activation=gelu):
        return self.linear(second, activation(self.linear(first, x, HIDDEN)), WIDTH)


def vit(net, x, modern=False):
    """ViTForImageClassification, with the names of transformers 4 or of its state dict in 5."""
    x = net.patches("vit.embeddings.patch_embeddings.projection", x)
    x = net.prepend("vit.embeddings.cls_token", x, 1, 1, WIDTH)
    x = x + net.positions("vit.embeddings.position_embeddings", 1, 17, WIDTH)
    names = ["attention.query", "attention.key", "attention.value", "output.dense"]
    *inputs, output = ["q_proj", "k_proj", "v_proj", "o_proj"] if modern else names
    mlp = ("mlp.fc1", "mlp.fc2") if modern else ("intermediate.dense", "output.dense")
    for index in range(2):
        at = f"vit.layers.{index}" if modern else f"vit.encoder.layer.{index}"
        y = net.norm(f"{at}.layernorm_before", x, 1e-12)
        y = attention(*(net.linear(f"{at}.attention.{name}", y, WIDTH) for name in inputs))
        x = x + net.linear(f"{at}.attention.{output}", y, WIDTH)
        x = x + net.mlp(net.norm(f"{at}.layernorm_after", x, 1e-12), *(f"{at}.{n}" for n in mlp))
    x = net.norm("vit.layernorm", x, 1e-12)
    net.linear("classifier", x, 5)
    return x[:, 0]


def _swiglu(x):
    gate, value = np.split(x, 2, -1)
    return gate * expit(gate) * value


def dinov2_tokens(net, x):
    """With two registers, and with the giant's SwiGLU."""
    positions = net.positions("embeddings.position_embeddings", 1, 17, WIDTH, antialias=True)
    x = net.patches("embeddings.patch_embeddings.projection", x) + positions[1:]
    x = net.prepend("embeddings.register_tokens", x, 1, 2, WIDTH)
    x = net.prepend("embeddings.cls_token", x, 1, 1, WIDTH)
    x[:, 0] += positions[0]
    net.tensor("embeddings.mask_token", 1, WIDTH)
    for at in ("encoder.layer.0", "encoder.layer.1"):
        y = net.norm(f"{at}.norm1", x, 1e-6)
        names = (f"{at}.attention.attention.{name}" for name in ("query", "key", "value"))
        y = attention(*(net.linear(name, y, WIDTH) for name in names))
        y = net.linear(f"{at}.attention.output.dense", y, WIDTH)
        x = x + y * net.tensor(f"{at}.layer_scale1.lambda1", WIDTH)
        y = net.mlp(
            net.norm(f"{at}.norm2", x, 1e-6),
            f"{at}.mlp.weights_in",
            f"{at}.mlp.weights_out",
            _swiglu,
        )
        x = x + y * net.tensor(f"{at}.layer_scale2.lambda1", WIDTH)
    return net.norm("layernorm", x, 1e-6)


def dinov3(net, x):
    def turn(heads):
        places = [(row, column) for row in (-0.75, -0.25, 0.25, 0.75) for column in (-0.5, 0.5)]
        angles = 2 * np.pi * np.kron(places, [1, 100**-0.5])
        pairs = (heads[:, 3:, :, :4] + 1j * heads[:, 3:, :, 4:]) * np.exp(1j * angles[:, None])
        return np.concatenate([heads[:, :3], np.concatenate([pairs.real, pairs.imag], -1)], 1)

    x = net.patches("embeddings.patch_embeddings", x)
    x = net.prepend("embeddings.register_tokens", x, 1, 2, WIDTH)
    x = net.prepend("embeddings.cls_token", x, 1, 1, WIDTH)
    for at in ("layer.0", "layer.1"):
        y = net.norm(f"{at}.norm1", x, 1e-5)
        inputs = (net.linear(f"{at}.attention.{n}_proj", y, WIDTH, bias=n != "k") for n in "qkv")
        y = net.linear(f"{at}.attention.o_proj", attention(*inputs, turn=turn), WIDTH)
        x = x + y * net.tensor(f"{at}.layer_scale1.lambda1", WIDTH)
        y = net.norm(f"{at}.norm2", x, 1e-5)
        gate, up = (net.linear(f"{at}.mlp.{name}_proj", y, HIDDEN) for name in ("gate", "up"))
        y = net.linear(f"{at}.mlp.down_proj", gate * expit(gate) * up, WIDTH)
        x = x + y * net.tensor(f"{at}.layer_scale2.lambda1", WIDTH)
    return net.norm("norm", x, 1e-5)[:, 0]


def _image_tower(net, x, epsilon, activation):
    net.tensor("text_model.embeddings.token_embedding.weight", 20_000, WIDTH)
    net.tensor("logit_scale", 1)
    for at in ("vision_model.encoder.layers.0", "vision_model.encoder.layers.1"):
        y = net.norm(f"{at}.layer_norm1", x, epsilon)
        y = attention(*(net.linear(f"{at}.self_attn.{name}_proj", y, WIDTH) for name in "qkv"))
        x = x + net.linear(f"{at}.self_attn.out_proj", y, WIDTH)
        y = net.norm(f"{at}.layer_norm2", x, epsilon)
        x = x + net.mlp(y, f"{at}.mlp.fc1", f"{at}.mlp.fc2", activation)
    return net.norm("vision_model.post_layernorm", x, epsilon)


def clip(net, x):
    x = net.patches("vision_model.embeddings.patch_embedding", x, bias=False)
    x = net.prepend("vision_model.embeddings.class_embedding", x, WIDTH)
    x = x + net.positions("vision_model.embeddings.position_embedding.weight", 17, WIDTH)
    net.tensors["vision_model.embeddings.position_ids"] = np.arange(17)[None]
    x = net.norm("vision_model.pre_layrnorm", x, 1e-5)
    x = _image_tower(net, x, 1e-5, lambda y: y * expit(1.702 * y))
    return net.linear("visual_projection", x[:, 0], 6, bias=False)


def siglip_tokens(net, x):
    x = net.patches("vision_model.embeddings.patch_embedding", x)
    x = x + net.positions("vision_model.embeddings.position_embedding.weight", 16, WIDTH)
    return _image_tower(net, x, 1e-6, gelu_tanh)


def siglip(net, x):
    x, at = siglip_tokens(net, x), "vision_model.head"
    probe = net.tensor(f"{at}.probe", 1, 1, WIDTH).repeat(len(x), 0)
    weights = np.split(net.tensor(f"{at}.attention.in_proj_weight", 3 * WIDTH, WIDTH), 3)
    biases = np.split(net.tensor(f"{at}.attention.in_proj_bias", 3 * WIDTH), 3)
    y = attention(*(y @ w.T + b for y, w, b in zip((probe, x, x), weights, biases, strict=True)))
    x = net.linear(f"{at}.attention.out_proj", y[:, 0], WIDTH)
    y = net.norm(f"{at}.layernorm", x, 1e-6)
    return x + net.mlp(y, f"{at}.mlp.fc1", f"{at}.mlp.fc2", gelu_tanh)


def _timm_blocks(net, x):
    for at in ("blocks.0", "blocks.1"):
        y = net.linear(f"{at}.attn.qkv", net.norm(f"{at}.norm1", x, 1e-6), 3 * WIDTH)
        x = x + net.linear(f"{at}.attn.proj", attention(*np.split(y, 3, -1)), WIDTH)
        x = x + net.mlp(net.norm(f"{at}.norm2", x, 1e-6), f"{at}.mlp.fc1", f"{at}.mlp.fc2")
    return net.norm("norm", x, 1e-6)


def timm_registers(net, x):
    x = net.patches("patch_embed.proj", x) + net.positions(
        "pos_embed", 1, 16, WIDTH, antialias=True
    )
    x = net.prepend("cls_token", net.prepend("reg_token", x, 1, 4, WIDTH), 1, 1, WIDTH)
    return _timm_blocks(net, x)[:, 0]


def timm_siglip(net, x):
    x = net.patches("patch_embed.proj", x) + net.positions(
        "pos_embed", 1, 16, WIDTH, antialias=True
    )
    x = _timm_blocks(net, x)
    latent = net.tensor("attn_pool.latent", 1, 1, WIDTH).repeat(len(x), 0)
    key, value = np.split(net.linear("attn_pool.kv", x, 2 * WIDTH), 2, -1)
    y = attention(net.linear("attn_pool.q", latent, WIDTH), key, value)
    x = net.linear("attn_pool.proj", y[:, 0], WIDTH)
    return x + net.mlp(
        net.norm("attn_pool.norm", x, 1e-6), "attn_pool.mlp.fc1", "attn_pool.mlp.fc2"
    )


def _depthwise(net, name, x):
    kernel = net.tensor(f"{name}.weight", x.shape[-1], 1, 7, 7)[:, 0]
    y = (windows(x, 7, 1, (3, 3)) * kernel).sum((-2, -1))
    return y + net.tensor(f"{name}.bias", x.shape[-1])


def timm_convnext(net, x):
    x = net.norm("stem.1", net.conv("stem.0", x, 8, 4, stride=4, bias=True), 1e-6)
    for stage, width in enumerate((8, 12)):
        if stage:
            x = net.norm("stages.1.downsample.0", x, 1e-6)
            x = net.conv("stages.1.downsample.1", x, width, 2, stride=2, bias=True)
        at = f"stages.{stage}.blocks.0"
        y = net.norm(f"{at}.norm", _depthwise(net, f"{at}.conv_dw", x), 1e-6)
        y = net.linear(f"{at}.mlp.fc2", gelu(net.linear(f"{at}.mlp.fc1", y, 4 * width)), width)
        x = x + y * net.tensor(f"{at}.gamma", width)
    x = net.norm("head.norm", x.mean((1, 2)), 1e-6)
    net.linear("head.fc", x, 5)
    return x


def convnext_v2(net, x):
    x = net.conv("embeddings.patch_embeddings", x, 8, 4, stride=4, bias=True)
    x = net.norm("embeddings.layernorm", x, 1e-6)
    for stage, width in enumerate((8, 12)):
        if stage:
            x = net.norm("encoder.stages.1.downsampling_layer.0", x, 1e-6)
            x = net.conv("encoder.stages.1.downsampling_layer.1", x, width, 2, stride=2, bias=True)
        at = f"encoder.stages.{stage}.layers.0"
        y = net.norm(f"{at}.layernorm", _depthwise(net, f"{at}.dwconv", x), 1e-6)
        y = gelu(net.linear(f"{at}.pwconv1", y, 4 * width))
        lengths = np.linalg.norm(y, axis=(1, 2), keepdims=True)
        gain, bias = (net.tensor(f"{at}.grn.{n}", 1, 1, 1, 4 * width) for n in ("weight", "bias"))
        y = y + gain * y * lengths / (lengths.mean(-1, keepdims=True) + 1e-6) + bias
        x = x + net.linear(f"{at}.pwconv2", y, width)
    return net.norm("layernorm", x.mean((1, 2)), 1e-12)


def timm_resnet(net, x):
    x = max_pool(relu(net.conv_norm(("conv1", "bn1"), x, 8, 7, stride=2)), 3, 2, (1, 1))
    for at, width, stride in (("layer1.0", 8, 1), ("layer2.0", 12, 2)):
        y = relu(net.conv_norm((f"{at}.conv1", f"{at}.bn1"), x, width, 3, stride=stride))
        y = net.conv_norm((f"{at}.conv2", f"{at}.bn2"), y, width, 3)
        if stride > 1:
            x = net.conv_norm((f"{at}.downsample.0", f"{at}.downsample.1"), x, width, 1, stride=2)
        x = relu(x + y)
    return x.mean((1, 2))


def resnet(net, x):
    def layer(at, x, width, size, stride=1):
        names = (f"resnet.{at}.convolution", f"resnet.{at}.normalization")
        return net.conv_norm(names, x, width, size, stride=stride)

    x = max_pool(relu(layer("embedder.embedder", x, 8, 7, stride=2)), 3, 2, (1, 1))
    for stage, width in enumerate((4, 6)):
        at = f"encoder.stages.{stage}.layers.0"
        y = relu(layer(f"{at}.layer.0", x, width, 1))
        y = relu(layer(f"{at}.layer.1", y, width, 3, stride=stage + 1))
        y = layer(f"{at}.layer.2", y, 4 * width, 1)
        x = relu(y + layer(f"{at}.shortcut", x, 4 * width, 1, stride=stage + 1))
    net.linear("classifier.1", x, 5)
    return x.mean((1, 2))


def googlenet(net, x):
    """The widths are those of table 1 in Szegedy et al. (2015)."""

    def layer(at, x, width, size, stride=1):
        names = (f"{at}.conv", f"{at}.bn")
        return relu(net.conv_norm(names, x, width, size, stride=stride, epsilon=1e-3))

    x = max_pool(layer("conv1", x, 64, 7, stride=2), 3, 2, (0, 1))
    x = layer("conv3", layer("conv2", x, 64, 1), 192, 3)
    for name, widths in {
        "3a": (64, 96, 128, 16, 32, 32),
        "3b": (128, 128, 192, 32, 96, 64),
        "4a": (192, 96, 208, 16, 48, 64),
        "4b": (160, 112, 224, 24, 64, 64),
        "4c": (128, 128, 256, 24, 64, 64),
        "4d": (112, 144, 288, 32, 64, 64),
        "4e": (256, 160, 320, 32, 128, 128),
        "5a": (256, 160, 320, 32, 128, 128),
        "5b": (384, 192, 384, 48, 128, 128),
    }.items():
        if name.endswith("a"):
            x = max_pool(x, 2 if name == "5a" else 3, 2, (0, 1))
        at = f"inception{name}.branch"
        branches = [
            layer(f"{at}1", x, widths[0], 1),
            layer(f"{at}2.1", layer(f"{at}2.0", x, widths[1], 1), widths[2], 3),
            layer(f"{at}3.1", layer(f"{at}3.0", x, widths[3], 1), widths[4], 3),
            layer(f"{at}4.1", max_pool(x, 3, 1, (1, 1)), widths[5], 1),
        ]
        x = np.concatenate(branches, -1)
    net.linear("aux1.fc2", x, 5)
    return x.mean((1, 2))


def _timm(name, **arguments):
    return {"architecture": name, "model_args": arguments, "pretrained_cfg": {}}


_TWO_HEADS = {"num_attention_heads": HEADS}
# Each forward pass, with its config. As in published ones, defaults are left out.
MODELS = {
    "vit": (vit, {"model_type": "vit", **_TWO_HEADS}),
    "vit5": (lambda net, x: vit(net, x, modern=True), {"model_type": "vit", **_TWO_HEADS}),
    "dinov2": (
        lambda net, x: dinov2_tokens(net, x)[:, 0],
        {"model_type": "dinov2_with_registers", "use_swiglu_ffn": True, **_TWO_HEADS},
    ),
    "dinov3": (dinov3, {"model_type": "dinov3_vit", "hidden_act": "silu", **_TWO_HEADS}),
    "clip": (clip, {"model_type": "clip", "vision_config": _TWO_HEADS}),
    "siglip": (siglip, {"model_type": "siglip", "vision_config": _TWO_HEADS}),
    "timm_registers": (timm_registers, _timm("vit_small_patch14_reg4_dinov2", num_heads=HEADS)),
    "timm_siglip": (timm_siglip, _timm("vit_base_patch16_siglip_224", num_heads=HEADS)),
    "timm_convnext": (timm_convnext, _timm("convnext_tiny")),
    "convnext_v2": (convnext_v2, {"model_type": "convnextv2"}),
    "timm_resnet": (timm_resnet, _timm("resnet18")),
    "resnet": (resnet, {"model_type": "resnet"}),
}
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 16, 8, 3), np.uint8)
IMAGES = (PIXELS / 255 - 0.4) / 0.3
_PROCESSOR = {"image_mean": [0.4] * 3, "image_std": [0.3] * 3}


def write(name, folder, dtype=np.float32):
    """Saves the model `name`. Returns its folder, the net, and its features of `PIXELS`."""
    (forward, config), net = MODELS[name], Net(dtype)
    features = forward(net, IMAGES)
    if "architecture" in config:
        config = config | {"pretrained_cfg": {"mean": [0.4] * 3, "std": [0.3] * 3}}
    return net.save(folder, config, _PROCESSOR), net, features
