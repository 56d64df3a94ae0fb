import math

import numpy as np
import pytest
import torch

from schemas.options import Loss
from workers.learning.joint_bayes import JointBayes
from workers.learning.loop import rate_at
from workers.learning.losses import loss_for


def at(*angles, length=1.0):
    return length * torch.tensor([[math.cos(angle), math.sin(angle)] for angle in angles])


def blended(angle):
    """Five parts of the plain cosine and one of the paper's psi, for m = 4."""
    k = int(4 * angle / math.pi)
    return (5 * math.cos(angle) + (-1) ** k * math.cos(4 * angle) - 2 * k) / 6


@pytest.mark.parametrize("angle", [0.3, 1.0, 2.0])
@pytest.mark.parametrize(
    ("kind", "true", "other"),
    [  # of an embedding of length 2, against centres of length 3
        (Loss.SOFTMAX, lambda t: 6 * math.cos(t), 6),
        (Loss.LSOFTMAX, lambda t: 6 * blended(t), 6),
        (Loss.SPHEREFACE, lambda t: 2 * blended(t), 2),
        (Loss.COSFACE, lambda t: 64 * (math.cos(t) - 0.35), 64),
        (Loss.ARCFACE, lambda t: 64 * math.cos(t + 0.5), 64),
    ],
)
def test_each_softmax_loss_follows_its_formula(kind, true, other, angle):
    expected = math.log(1 + math.exp(other * math.cos(angle - 1.2) - true(angle)))
    loss = loss_for(kind, at(0, 1.2, length=3), 64, None)
    assert loss(at(angle, length=2), torch.tensor([0])).item() == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_arcface_keeps_rising_where_the_angle_and_margin_pass_a_half_turn():
    loss = loss_for(Loss.ARCFACE, torch.eye(3)[[0, 2]], 64, None)
    embeddings = torch.nn.functional.pad(at(2.5, 2.7, 2.9, 3.1), (0, 1))
    assert (loss(embeddings, torch.zeros(4, dtype=torch.long)).diff() > 0).all()


def test_triplet_takes_the_nearest_negative_beyond_the_positive_or_else_the_furthest():
    def squared(angle):
        return 2 - 2 * math.cos(angle)

    losses = loss_for(Loss.TRIPLET, None, 64, None)(at(0, 0.5, 0.1, 0.6, 0.65), torch.tensor([0, 0, 1, 2, 3]))
    assert losses.tolist() == pytest.approx(
        [squared(0.5) - squared(0.6) + 0.2, squared(0.5) - squared(0.4) + 0.2, 0, 0, 0], abs=1e-5
    )


def test_the_rate_warms_up_and_then_follows_a_cosine():
    assert [rate_at(progress) for progress in (0, 0.05, 0.1, 0.55, 1)] == pytest.approx([0, 0.5, 1, 0.5, 0])


@pytest.fixture(scope="module")
def known():
    random = np.random.default_rng(0)
    shapes = random.standard_normal((2, 4, 4)) * [[[0.1]], [[0.07]]]
    people = np.repeat(np.arange(8000), random.integers(1, 6, 8000))
    faces = (
        0.2
        + (random.standard_normal((8000, 4)) @ shapes[0])[people]
        + random.standard_normal((len(people), 4)) @ shapes[1]
    )
    return JointBayes.fit(faces, people), [shape.T @ shape for shape in shapes], faces


def test_joint_bayesian_recovers_known_covariances(known):
    model, truths, _ = known
    for fitted, truth in zip((model.identity, model.variation), truths, strict=True):
        assert np.linalg.norm(fitted - truth) < 0.04 * np.linalg.norm(truth)


def test_its_ratio_is_that_of_the_two_gaussians_and_survives_the_head(known):
    from scipy.stats import multivariate_normal

    model, _, faces = known
    units = faces[:6] / np.linalg.norm(faces[:6], axis=1, keepdims=True)
    pairs, total = np.hstack([units[:3] - model.mean, units[3:] - model.mean]), model.identity + model.variation
    same, apart = (
        multivariate_normal(cov=np.block([[total, link], [link, total]])) for link in (model.identity, 0 * total)
    )
    assert model.ratio(units[:3], units[3:]) == pytest.approx(same.logpdf(pairs) - apart.logpdf(pairs))
    assert model.before_head(7 * (units - model.head.mean) @ model.head.matrix) == pytest.approx(units)
