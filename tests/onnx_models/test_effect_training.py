"""EffectNet's examples, training loop and export."""

from itertools import islice

import numpy as np
import pytest
import torch

from cleanplate.onnx_models.effects.inputs import DARKENING_FEATURE, MASK_FEATURE, Output
from cleanplate.onnx_models.effects.model import predict_effects
from cleanplate.onnx_models.runtime.session import Runtime
from cleanplate.onnx_models.training import effects, optimiser
from cleanplate.onnx_models.training.effect_network import EffectNet
from cleanplate.onnx_models.training.effect_samples import generate_samples
from cleanplate.onnx_models.training.sample_pool import SamplePool


def test_training_lowers_the_loss_and_the_export_matches_torch(tmp_path):
    samples = zip(*islice(generate_samples(0), 40), strict=True)
    features, labels = (torch.from_numpy(np.stack(each)) for each in samples)
    is_background = features[..., MASK_FEATURE] == 0
    is_shadow, ratios = labels[..., Output.DENSITY] > 80, features[..., DARKENING_FEATURE].float()
    assert ratios[is_background & is_shadow].mean() < ratios[is_background & ~is_shadow].mean()
    features, labels = features[:3], labels[:3]

    def compute_loss():
        with torch.no_grad():
            logits = network.train()(features)
            return effects.compute_loss(logits, labels.permute(0, 3, 1, 2) / 255, features)

    torch.manual_seed(0)
    network = EffectNet()
    initial_loss = compute_loss()
    effects.train_network(network, lambda: [features, labels], [4e-3] * 8)
    assert compute_loss() < 0.9 * initial_loss

    effects.export_network(network, tmp_path / "net.onnx")
    session = Runtime.select_device("cpu", 1).open_session(tmp_path / "net.onnx")
    direct, mirrored = network(torch.stack([features[0], features[0].flip(1)])).sigmoid().detach()
    expected = (direct + mirrored.flip(2)).numpy() / 2
    np.testing.assert_allclose(predict_effects(session, features[0].numpy()), expected, atol=1e-3)


def test_the_pool_replaces_its_oldest_examples_and_keeps_their_arrays_together():
    def generate_pairs(seed):
        yield from ((np.array([index]), np.array([-index])) for index in range(10**9))

    with SamplePool(generate_pairs, 0, "cpu", byte_limit=1024) as pool:
        while pool.sample_count < 200:
            pool.draw_batch(1)
        first, _ = pool.draw_batch(50)
    assert first.min() >= 200 - 64
    with SamplePool(generate_pairs, 0, "cpu", byte_limit=2**24) as pool:
        first, second = pool.draw_batch(50)
    assert torch.equal(first, -second)


def test_the_learning_rate_warms_up_holds_and_decays(monkeypatch):
    clock = iter(range(10_000))
    monkeypatch.setattr(optimiser, "monotonic", lambda: next(clock))
    rates = list(optimiser.schedule_rates(2.0, 1000))
    assert [rates[0], rates[200], rates[699]] == pytest.approx([0.02, 2, 1])
    assert len(rates) == 999
