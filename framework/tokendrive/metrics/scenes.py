"""How near imagined or reconstructed scenes are to the true ones. Each score is one value per window."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokendrive_data.bev import Cell

MAX_PSNR = 60.0  # dB, which identical frames score


def image_scores(images: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Of uint8 [batch, ..., height, width, 3]. The PSNR is of the squared error over all of a window's frames."""
    from torchmetrics.functional.image import structural_similarity_index_measure

    a, b = (x.flatten(0, -4).permute(0, 3, 1, 2) / 255 for x in (images, truth))
    error = (a - b).square().reshape(len(images), -1).mean(1)
    ssim = structural_similarity_index_measure(a, b, data_range=1.0, reduction="none")
    assert isinstance(ssim, Tensor)
    return {"psnr": (-10 * error.log10()).clamp(max=MAX_PSNR), "ssim": ssim.view(len(images), -1).mean(1)}


def bev_scores(cells: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Each class's IoU over a window's rasters [batch, ...], NaN where neither has it, and their mean."""
    a, b = (F.one_hot(x.flatten(1).long(), len(Cell)).bool() for x in (cells, truth))
    iou = (a & b).sum(1) / (a | b).sum(1)
    return {"bev_iou": iou.nanmean(1)} | {f"iou_{cell.name.lower()}": iou[:, cell] for cell in Cell}


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Between the Gaussians fitted to two sets of features [n, width], squared, as in FID."""
    first, second = first.double(), second.double()
    # With covariances A'A and B'B, the trace of the root of their product is the nuclear norm of AB'.
    a, b = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5).R for x in (first, second))
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.matrix_norm(a @ b.T, "nuc")
    return float((first.mean(0) - second.mean(0)).square().sum() + spread)
