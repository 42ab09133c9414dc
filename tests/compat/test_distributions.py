import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModule, set_interaction_type
from torch import nn
from torch.distributions import Categorical, Dirichlet
from torch.testing import assert_close
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss

from sekai.compat import MaskedDirichlet, MaskedMultiCategorical

NVEC = [3, 1, 2]
CHOICES = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 0, 1, 1, 0, 1], [0, 0, 1, 1, 1, 0], [0, 1, 1, 1, 1, 1]]) > 0
SLOTS = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 0, 1, 0, 0, 1], [0, 1, 0, 0, 1, 0], [0, 0, 1, 0, 0, 0]]) > 0


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def categorical(logits, mask):
    return MaskedMultiCategorical(logits, mask, NVEC)


both = pytest.mark.parametrize(("make", "mask"), [(categorical, CHOICES), (MaskedDirichlet, SLOTS)])


def test_choices_follow_torchs_categorical_on_the_allowed_entries():
    logits = torch.randn(4, 6, dtype=torch.float64)
    masked = categorical(logits, CHOICES)
    samples = masked.sample((20_000,))
    log_prob, entropy = torch.zeros(20_000, 4).double(), torch.zeros(4).double()
    for row in range(4):
        for entry, (part, allowed) in enumerate(
            zip(logits[row].split(NVEC), CHOICES[row].split(NVEC), strict=True)
        ):
            plain, chosen = Categorical(logits=part[allowed]), samples[:, row, entry]
            assert allowed[chosen].all()
            assert masked.mode[row, entry] == allowed.nonzero()[plain.mode]
            compact = (allowed.cumsum(0) - 1)[chosen]
            assert_close(compact.bincount().double() / 20_000, plain.probs, atol=0.015, rtol=0)
            log_prob[:, row] += plain.log_prob(compact)
            entropy[row] += plain.entropy()
    assert_close(masked.log_prob(samples), log_prob)
    assert_close(masked.entropy(), entropy)


def test_samples_take_the_shape_of_nvec():
    masked = MaskedMultiCategorical(torch.zeros(5, 8), torch.ones(8, dtype=torch.int8), [[1, 2], [3, 2]])
    assert masked.sample((7,)).shape == (7, 5, 2, 2)
    assert_close(masked.log_prob(masked.sample()), torch.full((5,), -math.log(12)))


def test_weights_follow_torchs_dirichlet_on_the_allowed_slots():
    concentration = 0.3 + 3 * torch.rand(4, 6, dtype=torch.float64)
    masked = MaskedDirichlet(concentration, SLOTS)
    samples = masked.sample((20_000,))
    assert not samples[:, ~SLOTS].any()
    assert_close(samples.sum(-1), torch.ones(20_000, 4).double())
    for row, allowed in enumerate(SLOTS):
        plain, weights = Dirichlet(concentration[row, allowed]), samples[:, row, allowed]
        assert_close(masked.log_prob(samples)[:, row], plain.log_prob(weights))
        assert_close(masked.entropy()[row], plain.entropy())
        assert_close(masked.mean[row, allowed], plain.mean)
        assert_close(masked.variance[row, allowed], plain.variance)
        assert_close(weights.mean(0), plain.mean, atol=0.006, rtol=0)
        assert_close(weights.var(0), plain.variance, atol=0, rtol=0.08)
        assert_close(-plain.log_prob(weights).mean(), plain.entropy(), atol=0.05, rtol=0)


def test_the_mode_is_the_peak_or_a_corner():
    concentration = torch.tensor([[2.0, 9.0, 4.0], [0.2, 0.9, 0.5], [0.5, 9.0, 3.0], [1.0, 9.0, 1.0]])
    mode = MaskedDirichlet(concentration, torch.tensor([True, False, True])).mode
    assert mode.tolist() == [[0.25, 0, 0.75], [0, 0, 1], [0, 0, 1], [1, 0, 0]]


def test_rsample_carries_the_gradient_of_the_mean():
    concentration = torch.tensor([0.5, 7.0, 2.0], requires_grad=True)
    MaskedDirichlet(concentration, torch.tensor([True, False, True])).rsample((50_000,))[
        :, 0
    ].mean().backward()
    assert_close(concentration.grad, torch.tensor([2.0, 0.0, -0.5]) / 2.5**2, atol=0.005, rtol=0)


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e-11, 1e-4, 1e6])
def test_extreme_concentrations_stay_finite(scale):
    concentration = torch.full((4, 6), scale, requires_grad=True)
    masked = MaskedDirichlet(concentration, SLOTS)
    samples = masked.rsample((2000,))
    assert_close(samples.sum(-1), torch.ones(2000, 4))
    assert_close(samples.mean(0), SLOTS / SLOTS.sum(-1, keepdim=True), atol=0.05, rtol=0)
    for result in (masked.log_prob(samples), masked.entropy(), samples[..., 0]):
        (gradient,) = torch.autograd.grad(result.mean(), concentration, retain_graph=True)
        assert result.isfinite().all() and gradient.isfinite().all()


@both
@pytest.mark.parametrize("junk", [math.nan, math.inf, -math.inf, -3.0])
def test_masked_entries_have_no_effect_and_no_gradient(make, mask, junk):
    clean = 0.5 + torch.rand(4, 6)
    dirty = torch.where(mask, clean, junk).requires_grad_()
    masked, expected = make(dirty, mask), make(clean, mask)
    action = masked.rsample() if masked.has_rsample else masked.sample()
    assert_close(masked.log_prob(action), expected.log_prob(action))
    assert_close(masked.entropy(), expected.entropy())
    (masked.log_prob(action) + masked.entropy()).sum().backward()
    assert dirty.grad.isfinite().all() and dirty.grad[mask].any() and not dirty.grad[~mask].any()


@both
def test_a_masked_choice_is_impossible_and_a_masked_score_is_ignored(make, mask):
    masked = make(torch.ones(4, 6), mask)
    action = torch.full((6,), 1 / 6) if masked.has_rsample else torch.tensor([0, 0, 0])
    assert masked.log_prob(action).isneginf().tolist() == [False] + [not masked.has_rsample] * 3


@both
def test_nothing_allowed_gives_zeros(make, mask):
    parameters = torch.full((4, 6), 2.0, requires_grad=True)
    masked = make(parameters, torch.zeros_like(mask))
    results = masked.log_prob(masked.sample()), masked.entropy()
    sum(results).sum().backward()
    assert not any(t.any() for t in (*results, masked.sample(), masked.mode, masked.mean, parameters.grad))


@both
def test_runs_on_a_device_that_cannot_be_read(make, mask):
    if "Dirichlet" in make.__name__ and torch.__version__ < "2.13":
        pytest.skip("this torch draws no gamma numbers on the meta device")
    masked = make(torch.ones(4, 6, device="meta"), mask.to("meta"))
    for action in (masked.sample(), masked.mode, masked.deterministic_sample):
        assert (masked.log_prob(action) + masked.entropy()).shape == (4,)


@pytest.mark.parametrize("interaction", InteractionType)
@pytest.mark.parametrize(
    ("kind", "name", "kwargs", "mask"),
    [
        (MaskedMultiCategorical, "logits", {"nvec": NVEC}, CHOICES),
        (MaskedDirichlet, "concentration", {}, SLOTS),
    ],
)
def test_serves_an_actor_and_the_ppo_loss(interaction, kind, name, kwargs, mask):
    network = nn.Sequential(nn.Linear(2, 6), nn.Softplus())
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], [name]),
        in_keys={name: name, "mask": "action_mask"},
        distribution_class=kind,
        distribution_kwargs=kwargs,
        return_log_prob=True,
    )
    td = TensorDict(observation=torch.randn(4, 2), action_mask=mask, batch_size=[4])
    with torch.no_grad(), set_interaction_type(interaction):
        action = actor(td)["action"]
    if kind is MaskedDirichlet:
        assert not action[~mask].any()
        assert_close(action.sum(-1), torch.ones(4))
    else:
        assert mask.gather(1, action + torch.tensor([0, 3, 4])).all()

    td.update({"advantage": torch.randn(4, 1), "value_target": torch.zeros(4, 1)})
    losses = ClipPPOLoss(actor, ValueOperator(nn.Linear(2, 1), ["observation"]))(td)
    assert_close(losses["loss_objective"], -td["advantage"].mean())
    assert_close(losses["entropy"], actor.get_dist(td).entropy().mean())
    (losses["loss_objective"] + losses["loss_entropy"]).backward()
    assert network[0].weight.grad.isfinite().all() and network[0].weight.grad.any()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: MaskedMultiCategorical(torch.ones(6), SLOTS, [3, 2]), "sum"),
        (lambda: MaskedMultiCategorical(torch.ones(6), SLOTS, [6, 0]), "at least 1"),
        (lambda: MaskedMultiCategorical(torch.ones(6), SLOTS, [3.5, 2.5]), "whole"),
        (lambda: categorical(torch.ones(6), SLOTS).log_prob(torch.zeros(4, 1)), "shape"),
        (lambda: MaskedDirichlet(torch.ones(5), SLOTS), "both be"),
        (lambda: MaskedDirichlet(torch.ones(3, 6), SLOTS), "both be"),
        (lambda: MaskedDirichlet(torch.ones(6), None), "bool tensor"),
        (lambda: MaskedDirichlet(torch.ones(6).long(), SLOTS), "floats"),
        (lambda: MaskedDirichlet(-torch.ones(6), SLOTS, validate_args=True), "concentration"),
    ],
)
def test_bad_arguments_are_named(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


def test_a_dirichlets_density_is_that_of_the_portfolio_which_the_market_makes():
    concentration, mask = torch.tensor([2.0, 3, 4, 5]), torch.tensor([True, False, True, True])
    scores = torch.tensor([[0.5, 0, 0.2, 0.3], [5, 0, 2, 3], [0.05, 9, 0.02, 0.03]])
    expected = torch.distributions.Dirichlet(concentration[mask]).log_prob(scores[0, mask])
    torch.testing.assert_close(MaskedDirichlet(concentration, mask).log_prob(scores), expected.expand(3))


def test_divergences_are_those_of_the_allowed_entries():
    torch.manual_seed(0)
    mask, values = torch.tensor([True, False, True, True, True]), (1 + torch.rand(2, 5)).requires_grad_()
    kl, plain = torch.distributions.kl_divergence, torch.distributions
    dirichlet = kl(*(MaskedDirichlet(row, mask) for row in values))
    torch.testing.assert_close(dirichlet, kl(*(plain.Dirichlet(row[mask]) for row in values)))
    choices = kl(*(MaskedMultiCategorical(row, mask, [3, 2]) for row in values))
    parts = [kl(*(plain.Categorical(logits=row[entries]) for row in values)) for entries in ([0, 2], [3, 4])]
    torch.testing.assert_close(choices, sum(parts))
    (gradient,) = torch.autograd.grad(dirichlet + choices, values)
    assert gradient.isfinite().all() and (gradient != 0).tolist() == [mask.tolist()] * 2
    assert kl(MaskedDirichlet(values[0], mask | True), MaskedDirichlet(values[0], mask)) == math.inf
