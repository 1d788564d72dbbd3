"""Compares timm backbones as medloom trains them with the unmodified ones."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from medloom import UserError
from medloom.networks.encoders.image import feature_width
from medloom.networks.encoders.timm import (
    TimmEncoder,
    build_backbone,
)
from medloom.networks.ops.convolutions import use_matrix_products
from medloom.networks.settings import BackboneSettings


def output_and_gradients(network, x):
    x = x.clone().requires_grad_()
    y = network(x).relu_()
    (y * torch.linspace(0, 1, y.numel()).view(y.shape)).sum().backward()
    return [y, x.grad, *(weight.grad for weight in network.parameters()), *network.buffers()]


@given(
    st.sampled_from([(1, 1), (3, 3), (2, 3)]),
    st.sampled_from([(1, 1), (2, 2), (1, 2)]),
    st.sampled_from([(0, 0), (1, 1), (1, 0)]),
    st.booleans(),
)
def test_matmul_convolution_matches_pytorch(kernel, stride, padding, bias):
    torch.manual_seed(0)
    plain = nn.Conv2d(64, 5, kernel, stride, padding, bias=bias).double()
    fast, x = (
        deepcopy(plain).to(memory_format=torch.channels_last),
        torch.randn(2, 64, 3, 5).double(),
    )
    use_matrix_products(fast)
    torch.testing.assert_close(output_and_gradients(fast, x), output_and_gradients(plain, x))


def test_a_strided_pointwise_stem_trains():
    """RepVGG has such a stem. With channels last, PyTorch's backward pass corrupts the heap."""
    torch.manual_seed(0)
    plain, x = nn.Conv2d(3, 8, 1, 2, bias=False), torch.randn(64, 3, 64, 64)
    fast = deepcopy(plain).to(memory_format=torch.channels_last)
    use_matrix_products(fast)
    actual = output_and_gradients(fast, x.contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(
        actual,
        output_and_gradients(plain.double(), x.double()),
        rtol=1e-3,
        atol=1e-2,
        check_dtype=False,
    )


@pytest.mark.parametrize(
    "name", ["resnet14t_narrow", "test_efficientnet", "test_convnext", "test_vit"]
)
def test_gradient_checkpointing_changes_no_gradient_or_running_statistic(name):
    torch.manual_seed(0)
    plain = build_backbone(BackboneSettings(name=name), 1, 64).double()
    checkpointed, x = deepcopy(plain), torch.randn(3, 1, 64, 64).double()
    TimmEncoder(
        {"backbone": {"name": name}, "images": {"size": 64}}, 1, checkpointed
    ).set_up_for_training(checkpointed, True)

    actual, expected = (
        [tensor for tensor in output_and_gradients(network, x) if tensor.is_floating_point()]
        for network in (checkpointed, plain)
    )
    torch.testing.assert_close(actual, expected)
    assert actual[0].shape == (3, feature_width(plain))


def test_a_resnets_stages_are_its_stem_and_its_four_layers():
    settings = {"backbone": {"name": "resnet14t_narrow"}, "images": {"size": 32}}
    encoder = TimmEncoder(settings, 3)
    names = {id(weight): key.partition(".")[0] for key, weight in encoder.module.named_parameters()}
    stages = [{names[id(weight)] for weight in stage} for stage in encoder.stages()]
    assert stages == [{"conv1", "bn1"}, {"layer1"}, {"layer2"}, {"layer3"}, {"layer4"}]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet188", "Did you mean resnet18"),
        ("resnet18.a1_in1", "Did you mean resnet18.a1_in1k"),
        ("local-dir:/somewhere", "no model named"),
    ],
)
def test_a_name_that_timm_does_not_list_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        build_backbone(BackboneSettings(name=name), 3, 32)
