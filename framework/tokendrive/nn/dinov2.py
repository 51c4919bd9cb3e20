"""DINOv2's vision transformer, which loads its published checkpoints.

Its parameter names are stored in every policy, and transformers renames its own between releases.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from tokendrive.nn.transformer import Layer, masked
from tokendrive_data.errors import UserError

PATCH = 14
_GRID = 37  # patches along a side of the pretraining images
_SIZES = {"dinov2-small": (384, 12), "dinov2-base": (768, 12), "dinov2-large": (1024, 24)}


class _Block(Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        qkv = nn.ModuleDict({name: nn.Linear(width, width) for name in ("query", "key", "value")})
        self.attention = nn.ModuleDict({"attention": qkv, "output": nn.ModuleDict({"dense": nn.Linear(width, width)})})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})
        self.layer_scale1, self.layer_scale2 = (
            nn.ParameterDict({"lambda1": nn.Parameter(torch.ones(width))}) for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        q, k, v = (
            part(normed).unflatten(-1, (-1, 64)).transpose(1, 2) for part in self.attention["attention"].children()
        )
        attended = self.attention["output"].get_submodule("dense")(masked(q, k, v).transpose(1, 2).flatten(2))
        x = torch.addcmul(x, attended, self.layer_scale1["lambda1"])
        return torch.addcmul(x, self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x)))), self.layer_scale2["lambda1"])


class Dinov2(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.width, layers = _SIZES[kind]
        self.cls_token = nn.Parameter(torch.zeros(1, 1, self.width))
        self.position_embeddings = nn.Parameter(torch.randn(1, 1 + _GRID**2, self.width) * 0.02)
        self.projection = nn.Conv2d(3, self.width, PATCH, PATCH)
        self.layer = nn.ModuleList(_Block(self.width) for _ in range(layers))
        self.layernorm = nn.LayerNorm(self.width, 1e-6)
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406]), False)
        self.register_buffer("std", 255 * torch.tensor([0.229, 0.224, 0.225]), False)

    def load_pretrained(self, source: str) -> None:
        """`source` is a Hugging Face name, or a folder that holds its model.safetensors."""
        from huggingface_hub import hf_hub_download

        try:
            folder = Path(source).expanduser()
            file = folder / "model.safetensors" if folder.is_dir() else hf_hub_download(source, "model.safetensors")
            weights = {
                name.removeprefix("embeddings.").removeprefix("patch_embeddings.").removeprefix("encoder."): weight
                for name, weight in load_file(file).items()
                if "mask_token" not in name
            }
            self.load_state_dict(weights)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise UserError(
                f"cannot load DINOv2 weights from {source}: {' '.join(str(error).split())[:200]} "
                "Without a network, name a folder that holds its model.safetensors."
            ) from None

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 [n, height, width, 3] to the class token [n, features] and the patches [n, rows, columns, features]."""
        patches = self.projection(((images - self.mean) / self.std).permute(0, 3, 1, 2))
        grid = self.position_embeddings[:, 1:].unflatten(1, (_GRID, _GRID)).permute(0, 3, 1, 2)
        x = (patches + F.interpolate(grid, patches.shape[2:], mode="bicubic")).flatten(2).transpose(1, 2)
        x = torch.cat([(self.cls_token + self.position_embeddings[:, :1]).expand(len(x), 1, -1), x], 1)
        for block in self.layer:
            x = block(x)
        x = self.layernorm(x)
        return x[:, 0], x[:, 1:].unflatten(1, patches.shape[2:])


def pretrained_dinov2(source: str) -> Dinov2:
    """A frozen DINOv2-small, to judge images by."""
    with torch.random.fork_rng(devices=[]):
        model = Dinov2("dinov2-small")
    model.load_pretrained(source)
    return model.eval().requires_grad_(False)


def whole_patches(images: Tensor) -> Tensor:
    """Images [n, height, width, 3], resized to the nearest whole number of patches."""
    size = [max(round(side / PATCH), 1) * PATCH for side in images.shape[1:3]]
    return F.interpolate(images.permute(0, 3, 1, 2).float(), size, mode="bilinear").permute(0, 2, 3, 1)
