"""Compares medloom's faster layers with PyTorch's plain ones."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from medloom.networks.encoders.hybrid import VisiblePatches, to_voxels
from medloom.networks.ops.attention import attend, use_faster_attention
from medloom.networks.ops.convolutions import (
    Conv,
    ConvTranspose,
    upsample_and_convolve,
    use_matrix_products,
)
from medloom.networks.ops.norms import BatchNorm, InstanceNorm


def triples(values):
    return st.tuples(*[st.sampled_from(values)] * 3)


def assert_same_with_gradients(fast, plain, inputs):
    grad_output = torch.randn_like(plain)
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, grad_output) for y in (fast, plain))
    )


def volumes(*shape):
    torch.manual_seed(0)
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


@given(
    st.integers(1, 2), st.sampled_from([1, 5]), triples([3, 4, 8]), triples([1, 3]), triples([1, 2])
)
def test_convolution_matches_pytorch(batch, channels, shape, kernel, stride):
    x, conv = volumes(batch, channels, *shape), Conv(channels, 3, kernel, stride).double()
    plain = F.conv3d(x, conv.weight, conv.bias, stride, [side // 2 for side in kernel])
    assert_same_with_gradients(conv(x), plain, [x, *conv.parameters()])


@given(st.integers(1, 2), triples([3, 4]), triples([1, 2]), st.booleans())
def test_convolution_with_more_weights_than_inputs_matches_pytorch(batch, shape, stride, pad):
    x, conv = volumes(batch, 2, *shape), Conv(2, 40, stride=stride).double()
    with torch.inference_mode():  # whatever this call caches must also work in training
        conv(x, pad=pad)
    plain = F.conv3d(x, conv.weight, conv.bias, stride, int(pad))
    assert_same_with_gradients(conv(x, pad=pad), plain, [x, *conv.parameters()])


@given(st.integers(1, 2), triples([3, 4, 7]), st.booleans())
def test_depthwise_convolution_matches_pytorch(batch, shape, pad):
    x, conv = volumes(batch, 4, *shape), Conv(4, 4, groups=4).double()
    plain = F.conv3d(x, conv.weight, conv.bias, padding=int(pad), groups=4)
    assert_same_with_gradients(conv(x, pad=pad), plain, [x, *conv.parameters()])


@given(triples([1, 2, 5]))
def test_folded_upsampling_matches_upsampling_then_convolving(shape):
    x = volumes(3, 2, *shape)
    up, conv = (
        nn.ConvTranspose3d(2, 2, 2, stride=2).double(),
        nn.Conv3d(2, 3, 3, padding=1).double(),
    )
    inputs = [x, *up.parameters(), *conv.parameters()]
    folded = upsample_and_convolve(x, up, conv.weight, conv.bias)
    assert_same_with_gradients(folded, conv(up(x)), inputs)


def test_batch_norm_matches_pytorch():
    x, norm, plain = volumes(2, 3, 4, 1, 6), BatchNorm(3).double(), nn.BatchNorm3d(3).double()
    plain.weight, plain.bias = map(nn.init.normal_, (norm.weight, norm.bias))
    assert_same_with_gradients(norm(x), plain(x), [x, *norm.parameters()])
    torch.testing.assert_close(norm.state_dict(), plain.state_dict())


@pytest.mark.parametrize("norm", [BatchNorm(8), InstanceNorm(8)])
def test_norms_stay_exact_on_a_million_voxels(norm):
    x = volumes(1, 96, 96, 96, 8).detach().abs().movedim(-1, 1)
    torch.testing.assert_close(norm(x.float()), F.instance_norm(x).float())


def test_instance_norm_matches_pytorch():
    x, norm = volumes(2, 3, 4, 5, 6), InstanceNorm(3, affine=True).double()
    nn.init.normal_(norm.weight)
    plain = F.instance_norm(x, weight=norm.weight, bias=norm.bias)
    assert_same_with_gradients(norm(x), plain, [x, *norm.parameters()])


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_instance_norm_in_half_precision_has_only_rounding_error(batch, dtype):
    x = (volumes(batch, 20, 30, 7, 3).movedim(-1, 1) + 4).to(dtype)
    grad_output = torch.randn_like(x)
    actual, expected = InstanceNorm(3)(x), F.instance_norm(x.double().contiguous())
    gradients = [
        torch.autograd.grad(y, x, grad_output.to(y).contiguous())[0] for y in (actual, expected)
    ]
    for fast, plain in [(actual, expected), gradients]:
        assert fast.dtype == dtype
        assert (fast - plain).double().norm() < torch.finfo(dtype).eps * plain.double().norm()


@pytest.mark.parametrize("side", [1, 2, 4])
@given(grid=triples([2, 3]), count=st.integers(1, 7))
def test_convolving_visible_blocks_equals_masking_a_dense_convolution(side, grid, count):
    x, conv = volumes(2, 2, *(n * side for n in grid)), Conv(2, 3).double()
    order = torch.rand(2, grid[0] * grid[1] * grid[2]).argsort()
    visible = VisiblePatches(order[:, :count].sort().values, grid)
    mask = to_voxels(visible.mask(), side)

    blocks = conv(visible.with_halo(visible.cut(x)), pad=False)

    plain = F.conv3d(x * mask, conv.weight, conv.bias, padding=1) * mask
    assert_same_with_gradients(visible.paste(blocks, torch.zeros(3)), plain, [x, conv.weight])


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("kernel", [(3, 3, 3), (3, 3, 1), (3, 3)])
def test_bf16_weight_gradients_match_fp32_on_the_smallest_feature_maps(kernel, stride):
    torch.manual_seed(0)
    if len(kernel) == 3:
        conv = Conv(24, 32, kernel, tuple(stride if side > 1 else 1 for side in kernel))
    else:
        use_matrix_products(conv := torch.nn.Conv2d(24, 32, kernel, stride, padding=1))
    for batch, *sides in product((1, 2), *[(1, 2, 3, 4)] * len(kernel)):
        x = torch.randn(batch, 24, *sides)
        grad_output = torch.randn_like(plain := conv(x))
        [expected] = torch.autograd.grad(plain, conv.weight, grad_output)
        with torch.autocast("cpu", torch.bfloat16):
            y = conv(x)
        [actual] = torch.autograd.grad(y, conv.weight, grad_output.bfloat16())
        assert (actual - expected).abs().max() < 0.03 * expected.abs().max(), (batch, sides)


@pytest.fixture
def without_amx(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)


def assert_close_in_bf16(forward, plain, inputs):
    with torch.autocast("cpu", torch.bfloat16), torch.profiler.profile() as profile:
        y = forward()
    assert "aten::softmax" in {event.name for event in profile.events()}
    grad_output = torch.randn_like(plain)
    actual, expected = (
        [output, *torch.autograd.grad(output, inputs, grad_output)] for output in (y.float(), plain)
    )
    for tensor, exact in zip(actual, expected, strict=True):
        assert (tensor - exact).norm() < 0.02 * exact.norm()


def test_unfused_attention_matches_the_fused_kernel(without_amx):
    torch.manual_seed(0)
    qkv = torch.randn(3, 2, 4, 9, 16, requires_grad=True)
    visible = (torch.arange(9) < torch.tensor([[9], [4]]))[:, None, None]
    plain = F.scaled_dot_product_attention(*qkv, visible)
    assert_close_in_bf16(lambda: attend(*qkv, visible), plain, qkv)


def test_timm_attention_is_unfused_only_for_short_sequences_in_bf16_training(without_amx):
    from timm.layers import Attention

    torch.manual_seed(0)
    use_faster_attention(layer := Attention(32, num_heads=4))
    x = torch.randn(2, 9, 32, requires_grad=True)
    assert_close_in_bf16(lambda: layer(x), layer(x), x)
    with torch.autocast("cpu", torch.bfloat16):
        for other in (x.detach(), x.repeat(1, 100, 1)):
            layer(other)
            assert layer.fused_attn


@pytest.mark.parametrize("shape", [(9, 10, 1), (9, 10, 2), (1, 5, 4)])
@pytest.mark.parametrize(("kernel", "padding", "groups"), [(3, 1, 48), (2, 0, 1)])
def test_a_transposed_convolution_of_a_thin_map_has_the_right_gradient_in_bf16(
    shape, kernel, padding, groups
):
    """Thick-slice scans, such as cardiac MRI, reach the decoder as maps of a single slice."""
    torch.manual_seed(0)
    layer = ConvTranspose(48, 48, kernel, stride=2, padding=padding, groups=groups)
    layer = layer.to(memory_format=torch.channels_last_3d)
    x = torch.randn(2, 48, *shape).contiguous(memory_format=torch.channels_last_3d)

    def gradient(in_bf16):
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
            return torch.autograd.grad(layer(x).float().square().sum(), layer.weight)[0]

    expected = gradient(in_bf16=False)
    assert (gradient(in_bf16=True) - expected).norm() < 0.02 * expected.norm()
