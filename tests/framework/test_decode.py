import pytest
import torch

from tokendrive.decode import UNKNOWN, Draw, generate, sample
from tokendrive.nn.transformer import TransformerConfig
from tokendrive.policy.weights import store_for_planning
from tokendrive.sequence import Layout, Prefix, Slot, TokenModel

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WARM = Draw((0.0, 1.0, 1.0), top_p=0.9)


def build(parallel=False, prefix=True, device="cpu"):
    torch.manual_seed(0)
    layout = Layout([Slot("scene", 11, 4, parallel), Slot("action", 5)] * 3)
    model = TokenModel(TransformerConfig(2, 32, 4, 2, 48), layout, learned_places=True).eval()
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter) * 0.3)
    lead = Prefix(torch.randn(2, 5, 32).to(device), torch.tensor([0, 8, 16, 17, 18], device=device)) if prefix else None
    return model.to(device), lead, torch.tensor([3, 4], device=device)


def logits_by_place(model, prefix, tokens):
    """From the uncached training pass."""
    states = model(prefix, model.embed(tokens, slice(None)))
    return {
        place: logits
        for name, hidden in states.items()
        for place, logits in zip(
            model.layout.places(name)[::-1], model.logits(hidden, name).unbind(1)[::-1], strict=False
        )
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize(("prefix", "given"), [(True, 0), (True, 5), (False, 4)])
def test_cached_decoding_equals_uncached_for_every_sample(device, parallel, prefix, given):
    from tokendrive.nn.noise import uniform

    model, lead, seeds = build(parallel, prefix, device)
    temperatures = torch.tensor(WARM.temperatures, device=device)
    for _ in range(2):  # the second call replays the first one's CUDA graphs
        seeds, start = seeds + 2, torch.randint(5, (2, 15), device=device)
        start[:, given:] = UNKNOWN
        tokens = generate(model, lead, seeds, WARM, start, given)
        logits = [logits_by_place(model, lead, tokens[:, k]) for k in range(3)]
        noise = uniform(seeds, "decode", 45).view(2, 3, 15)
        for place in range(given, 15):
            expected = sample(torch.stack([row[place] for row in logits], 1), noise[..., place], temperatures, WARM)
            assert torch.equal(tokens[..., place], expected)
        assert torch.equal(tokens[:, 1, :given], start[:, :given])
        assert not torch.equal(tokens[:, 1], tokens[:, 2])


@pytest.mark.parametrize("parallel", [False, True])
def test_no_training_position_sees_its_own_target(parallel):
    model, prefix, _ = build(parallel)
    tokens = torch.zeros(2, 15, dtype=torch.long)
    before = logits_by_place(model, prefix, tokens)
    after = logits_by_place(model, prefix, tokens.index_fill(1, torch.tensor(6), 3))
    changed = [place for place in range(15) if not torch.allclose(before[place], after[place], atol=1e-5)]
    assert changed == list(range(9 if parallel else 7, 15))


def test_each_slot_keeps_to_its_vocabulary_and_forced_tokens_stay():
    model, prefix, seeds = build()
    forced = torch.full((2, 15), UNKNOWN).index_fill(1, torch.tensor(9), 2)
    tokens = generate(model, prefix, seeds, Draw((100.0,) * 100), forced)
    assert set(tokens[..., 4].flatten().tolist()) == set(range(5))
    assert set(tokens[..., 5].flatten().tolist()) == set(range(11))
    assert (tokens[..., 9] == 2).all()


def test_a_window_draws_the_same_in_any_batch_and_beside_any_number_of_samples():
    model, prefix, seeds = build()
    alone = generate(model, Prefix(prefix.tokens[1:], prefix.positions), seeds[1:], Draw((0.0, 1.0), top_p=0.9))
    assert torch.equal(alone, generate(model, prefix, seeds, WARM)[1:, :2])


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (Draw((1.0,)), [0.1, 0.4, 0.2, 0.3]),
        (Draw((0.5,)), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (Draw((1.0,), top_k=2), [0, 4 / 7, 0, 3 / 7]),
        (Draw((1.0,), top_p=0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
        (Draw((0.0,)), [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_hand_worked_distribution(draw, expected):
    noise = (torch.arange(3000)[:, None] + 0.5) / 3000
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(3000, 1, 4)
    codes = sample(logits, noise, torch.tensor(draw.temperatures), draw)
    assert (codes.flatten().bincount(minlength=4) / 3000).tolist() == pytest.approx(expected, abs=1e-3)


def test_weights_stored_for_planning_give_the_same_logits():
    torch.manual_seed(0)
    model = TokenModel(TransformerConfig(1, 384, 6, ffn_width=384), Layout([Slot("few", 7), Slot("many", 405)])).eval()
    x = torch.randn(2, 20, 384)

    def logits(tokens):
        hidden = model.transformer(x[:, :tokens], torch.arange(tokens))
        return torch.cat([model.logits(hidden, name) for name in ("few", "many")], -1)

    expected = logits(20)
    store_for_planning(model, bf16=False)
    assert "forward" in vars(model.transformer.blocks[0].qkv)
    for tokens in (3, 20):
        torch.testing.assert_close(logits(tokens), expected[:, :tokens], atol=1e-4, rtol=0)
