"""The intent latent: a prior from the memory, a posterior from the true future, and the codebook that they share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokendrive.config import at_least, require
from tokendrive.nn.noise import normal
from tokendrive.nn.transformer import Transformer, TransformerConfig, embedding, masked, mlp
from tokendrive.precision import full_precision
from tokendrive.tokenizers.controls import SPAN, control_tokens, fit_controls, standardize
from tokendrive_data.batches import Batch
from tokendrive_data.geometry import step_speeds

POOLING_QUERIES = 4
LOCAL_TOKENS = 4
CONTROL_WIDTH = 8


@dataclass
class IntentConfig:
    codes: int = 20
    width: int = 32
    control_bins: int = 3000
    kl_weight: float = 0.05
    commit_weight: float = 0.05
    # Two losses of ours. With both at 0, the loss is the paper's.
    aux_weight: float = 1.0  # a trajectory decoder on the posterior, which otherwise may ignore the future
    distance_weight: float = 0.1  # a decoder of the distance driven on the prior, which teaches the memory its cues

    def __post_init__(self) -> None:
        at_least(self, "model.intent", codes=1, width=1, control_bins=2, kl_weight=0, commit_weight=0)
        at_least(self, "model.intent", aux_weight=0, distance_weight=0)


class Prior(nn.Module):
    """p(z | memory): attention pooling, then an MLP. Each level is pooled apart, or the newest would drown the rest."""

    def __init__(self, levels: Sequence[int], width: int, latent: int) -> None:
        super().__init__()
        self.levels = list(levels)
        self.norm = nn.LayerNorm(width)
        self.queries = embedding(len(levels), POOLING_QUERIES, width)
        self.values = nn.Linear(len(levels) * POOLING_QUERIES * width, width)
        self.mlp = mlp(width, 2 * width, 2 * latent)

    def forward(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The Gaussian's parameters, and the pooled memory."""
        levels = zip(self.queries, self.norm(memory).split(self.levels, 1), strict=True)
        pooled = self.values(torch.cat([(queries @ x.mT).softmax(-1) @ x for queries, x in levels], 1).flatten(1))
        return self.mlp(pooled), pooled


class Posterior(nn.Module):
    """q(z | memory, future): the controls become four local tokens and a global one, for a small transformer."""

    def __init__(self, config: IntentConfig, steps: int, width: int, heads: int, discrete: bool) -> None:
        super().__init__()
        require(steps % LOCAL_TOKENS == 0, f"the intent needs a horizon of a multiple of {LOCAL_TOKENS} steps")
        self.bins = config.control_bins
        self.table = None
        if discrete:  # neighbouring bins start alike, or a rare bin would never be learned
            angles = torch.linspace(-SPAN, SPAN, self.bins)[:, None] * 2.0 ** torch.arange(-3, CONTROL_WIDTH // 2 - 3)
            self.table = nn.Parameter(torch.cat([angles.sin(), angles.cos()], 1).repeat(2, 1))
        self.local = mlp(2 * steps // LOCAL_TOKENS * (CONTROL_WIDTH if discrete else 1), width, width)
        self.whole = mlp((LOCAL_TOKENS + 1) * width, width, width)
        self.transformer = Transformer(TransformerConfig(1, width, heads, ffn_width=2 * width))
        self.out = nn.Linear(width, 2 * config.width)

    def forward(self, controls: Tensor, pooled: Tensor) -> Tensor:
        if self.table is None:
            x = standardize(controls)
        else:
            tokens = control_tokens(controls, self.bins)
            x = F.embedding(tokens + self.bins * (torch.arange(tokens.shape[1], device=tokens.device) % 2), self.table)
        local = self.local(x.reshape(len(x), LOCAL_TOKENS, -1))
        x = torch.cat([local, self.whole(torch.cat([local.flatten(1), pooled], 1))[:, None]], 1).float()
        return self.out(self.transformer(x, torch.arange(x.shape[1], device=x.device), masked, last=1)[:, 0])


def _gaussian(parameters: Tensor) -> tuple[Tensor, Tensor]:
    mean, spread = parameters.float().chunk(2, -1)
    return mean, F.softplus(spread - 1) + 0.05


class Intent(nn.Module):
    def __init__(
        self, config: IntentConfig, levels: Sequence[int], steps: int, dt: float, width: int, heads: int, discrete: bool
    ) -> None:
        """`levels` are the token counts of the memory's levels, oldest first."""
        super().__init__()
        self.config, self.dt = config, dt
        self.prior = Prior(levels, width, config.width)
        self.posterior = Posterior(config, steps, width, heads, discrete)
        self.codebook = embedding(config.codes, config.width, std=0.05)
        self.project = nn.Linear(config.width, width)
        self.decoder = mlp(config.width + 1, 2 * width, 2 * steps)
        self.distance = mlp(config.width + 1, 2 * width, steps)

    def _entries(self) -> Tensor:
        return F.rms_norm(self.codebook, (self.config.width,))

    @full_precision()
    def _snap(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The nearest entry with a straight-through gradient, its code, and the commitment loss.

        Latents and entries are scaled to one length. Otherwise that gradient pushes latents outwards without end.
        """
        z, entries = F.rms_norm(z, z.shape[-1:]), self._entries()
        code = (z @ entries.T).argmax(-1)
        entry = F.embedding(code, entries)
        return z + (entry - z).detach(), code, F.mse_loss(z, entry)

    def infer(self, memory: Tensor, override: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The intent token [batch, 1, width] at the prior's mean, and its code.

        The paper's interventions `override` it with a mix of entries [batch, codes], or remove it with an empty one.
        """
        z, code, _ = self._snap(_gaussian(self.prior(memory)[0])[0])
        if override is None:
            return self.project(z)[:, None], code
        return self.project(override @ self._entries())[:, None] if override.numel() else memory[:, :0], code

    def learn(self, memory: Tensor, batch: Batch, speed: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The intent token, which is the prior's in training too, and equation 3's terms other than L_traj."""
        config, future = self.config, batch["future"]
        parameters, pooled = self.prior(memory)
        p_mean, p_std = _gaussian(parameters)
        q_mean, q_std = _gaussian(self.posterior(fit_controls(future, speed, self.dt), pooled))
        kl = ((p_std / q_std).log() + (q_std**2 + (q_mean - p_mean) ** 2) / (2 * p_std**2) - 0.5).sum(-1).mean()
        p, p_code, p_commit = self._snap(p_mean + p_std * normal(batch["seed"], "prior", config.width))
        q, q_code, q_commit = self._snap(q_mean + q_std * normal(batch["seed"], "posterior", config.width))
        decoded = self.decoder(torch.cat([q, speed[:, None] / 5], 1)).float()
        aux = F.smooth_l1_loss(10 * decoded, future[..., :2].flatten(1))
        driven = self.distance(torch.cat([p_mean, speed[:, None] / 5], 1)).float()
        distance = F.mse_loss(10 * driven, step_speeds(future, 1.0).cumsum(1))
        commit = p_commit + q_commit
        ours = config.aux_weight * aux + config.distance_weight * distance
        return self.project(p)[:, None], {
            "loss": config.kl_weight * kl + config.commit_weight * commit + ours,
            "kl": kl,
            "commit": commit,
            "aux": aux,
            "distance": distance,
            "prior": F.one_hot(p_code, config.codes).sum(0),
            "posterior": F.one_hot(q_code, config.codes).sum(0),
        }
