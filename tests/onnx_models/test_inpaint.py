"""A trained image-and-mask network as the guide of inpainting."""

from functools import cache

import numpy as np
import pytest
import torch

import cleanplate
from cleanplate.onnx_models.flow.learned import FLOWNET_PATH
from cleanplate.onnx_models.inpaint.model import InpaintingNetwork
from cleanplate.onnx_models.runtime.session import Runtime
from cleanplate.onnx_models.training.export import export_network


class ColourNetwork(torch.nn.Module):
    """Predicts one colour for the hole from the mean colour around it."""

    def __init__(self, output_range):
        super().__init__()
        self.layer, self.output_range = torch.nn.Conv2d(3, 3, 1), output_range

    def forward(self, image, mask):
        mean = image.sum((2, 3), keepdim=True) / (1 - mask).sum((2, 3), keepdim=True)
        return self.output_range * (image + mask * self.layer(mean))


@cache
def train_network(output_range):
    """Return a network trained to give a hole the colour around it, with R and B swapped."""
    torch.manual_seed(0)
    network, mask = ColourNetwork(output_range), torch.zeros(1, 1, 8, 8)
    mask[..., 2:6, 2:6] = 1
    optimiser = torch.optim.Adam(network.parameters(), 0.1)
    for _ in range(150):
        colours = torch.rand(16, 3, 1, 1)
        error = (network(colours * (1 - mask), mask) / output_range - colours.flip(1)) * mask
        optimiser.zero_grad()
        error.square().mean().backward()
        optimiser.step()
    return export_network(network, (torch.zeros(1, 3, 8, 8), mask), ["image", "mask"])


@pytest.mark.parametrize("output_range", [1, 255])
def test_either_output_range_is_read_at_any_size(output_range):
    image, hole = np.full((700, 45, 3), (200, 100, 30), np.float32), np.zeros((700, 45), bool)
    hole[100:300, 10:30] = True
    result = InpaintingNetwork(train_network(output_range), "", Runtime()).inpaint_image(
        image, hole
    )
    assert np.array_equal(result[~hole], image[~hole])
    assert result[200, 20] == pytest.approx([30, 100, 200], abs=8)


def test_the_network_selects_real_pixels_of_the_plate(tmp_path):
    (path := tmp_path / "own.onnx").write_bytes(train_network(255))
    texture = np.random.default_rng(0).uniform(0.9, 1.1, (100, 200, 1)).astype(np.float32)
    image, matte = texture * np.float32([6, 3, 1]), np.zeros((100, 200), bool)
    image[:, 130:], matte[30:70, 40:80] = image[:, 130:, ::-1].copy(), True
    plain, guided = (cleanplate.remove([image], matte, inpaint=name)[0] for name in ("patch", path))
    centre = np.s_[45:55, 55:65]
    assert plain[centre].mean((0, 1)) == pytest.approx([6, 3, 1], rel=0.1)
    red, green, blue = guided[centre].mean((0, 1))
    assert blue > 2.5 and red < 4 and green == pytest.approx(3, rel=0.2)
    assert guided[centre][..., 1].std() > 0.1  # the network's own fill is flat
    assert np.array_equal(guided[~matte], image[~matte])


@pytest.mark.parametrize(
    ("name", "message"),
    [("none.onnx", "cannot read"), (FLOWNET_PATH, "must take an image"), ("lama", "no weights")],
)
def test_a_missing_or_unsuitable_model_is_explained(name, message, tmp_path, monkeypatch):
    monkeypatch.setenv("CLEANPLATE_WEIGHTS", str(tmp_path))
    image, matte = np.random.default_rng(0).random((60, 60, 3)), np.pad(np.ones((20, 20)), 20)
    with pytest.raises(cleanplate.CleanplateError, match=message):
        cleanplate.remove([image], matte, inpaint=name)[0]
