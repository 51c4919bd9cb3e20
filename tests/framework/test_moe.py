import pytest
import torch
import torch.nn.functional as F

from tokendrive.nn.moe import MoE, routing_terms


def one_token_at_a_time(moe, x):
    rows = []
    for token in x.flatten(0, 1):
        weights, chosen = (token @ moe.router).softmax(0).topk(moe.active)
        weights = weights / weights.sum() if moe.active > 1 else weights
        gates, ups = (moe.gate_up[chosen] @ token).chunk(2, 1)
        rows.append(weights @ (moe.down[chosen] @ (F.silu(gates) * ups)[..., None])[..., 0])
    return torch.stack(rows).view(x.shape)


@pytest.mark.parametrize("active", [1, 2])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_experts_equal_a_naive_loop_and_an_idle_one_has_a_zero_gradient(device, active):
    torch.manual_seed(0)
    moe, x = MoE(32, 48, 5, active).to(device), torch.randn(3, 13, 32, device=device)
    with torch.no_grad():
        x[..., 0], moe.router[0, 2] = 1, -50
    x.requires_grad_()
    with torch.autocast(device, torch.bfloat16, device == "cuda"):
        fast = moe(x).float()
    naive, inputs = one_token_at_a_time(moe, x), [x, *moe.parameters()]
    found, expected = ([y, *torch.autograd.grad(y.square().sum(), inputs)] for y in (fast, naive))
    for a, b in zip(found, expected, strict=True):
        assert (a - b).norm() < (0.03 if device == "cuda" else 1e-5) * b.norm()
    use = routing_terms(moe)["experts_0"]
    assert use[2] == 0 and use.sum() == 39 * active and not found[-1][2].any()


def test_the_balance_loss_is_one_at_an_even_load_and_the_expert_count_when_one_takes_all():
    moe = MoE(4, 4, 4, 1)
    moe.router.data = 50 * torch.eye(4)
    for tokens, expected in ((torch.eye(4), 1), (torch.eye(4)[[0] * 4], 4)):
        moe(tokens[None])
        assert routing_terms(moe)["balance"].item() == pytest.approx(expected)
