"""The Dice and cross-entropy loss of `segment`."""

import pytest
import torch
from monai.losses import DiceCELoss, DiceLoss

import medloom
from medloom.methods.segment.loss import batch_dice_loss, cross_entropy_and_dice, loss_terms

from support.commands import weights_of
from support.phantoms import TINY


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return torch.randn(2, 4, 5, 6, 7, requires_grad=True), torch.randint(3, (2, 5, 6, 7))


def total_loss(*arguments):
    return sum(cross_entropy_and_dice(*arguments)).mean()


def test_the_loss_matches_monai(batch):
    logits, masks = batch
    monai = DiceCELoss(
        to_onehot_y=True, softmax=True, squared_pred=True, smooth_nr=0, smooth_dr=1e-6
    )
    torch.testing.assert_close(total_loss(logits, masks), monai(logits, masks[:, None]))


def test_ignoring_voxels_equals_cropping_them(batch):
    logits, masks = batch
    padded = masks.clone()
    padded[:, 3:] = -1
    torch.testing.assert_close(
        total_loss(logits, padded), total_loss(logits[:, :, :3], masks[:, :3])
    )


def test_a_class_that_a_source_lacks_is_not_trained_as_background(batch):
    logits, masks = batch
    annotated = torch.tensor([[True, True, True, False]] * 2)
    # The same prediction, with the probability of class 3 added to the background's.
    merged = torch.cat([logits[:, [0, 3]].logsumexp(1, keepdim=True), logits[:, 1:3]], dim=1)

    loss = total_loss(logits, masks, annotated)

    torch.testing.assert_close(loss, total_loss(merged, masks))
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_half_precision_does_not_overflow():
    torch.manual_seed(0)
    logits = torch.randn(1, 2, 48, 48, 48) + torch.tensor([0.0, 4.0]).view(2, 1, 1, 1)
    masks = torch.ones(1, 48, 48, 48, dtype=torch.long)
    assert total_loss(logits.half(), masks).item() == pytest.approx(
        total_loss(logits, masks).item(), rel=1e-3
    )


def test_batch_dice_matches_monai(batch):
    logits, masks = batch
    masks[0] = 0
    monai = DiceLoss(
        include_background=False,
        to_onehot_y=True,
        softmax=True,
        squared_pred=True,
        smooth_nr=0,
        smooth_dr=1e-6,
        batch=True,
    )
    loss = batch_dice_loss(*loss_terms(logits, masks)[1:])
    torch.testing.assert_close(loss, monai(logits, masks[:, None]))
    # Unlike a sample's own Dice, it lowers a label's logits in the sample that is empty.
    assert (torch.autograd.grad(loss, logits)[0][0, 1].sum()) > 0


def test_batch_dice_does_not_count_a_label_where_it_is_unknown(batch):
    logits, masks = batch
    masks[0][masks[0] == 2] = 0
    known = torch.tensor([[True, True, False, True], [True] * 4])
    both, second = loss_terms(logits, masks, known), loss_terms(logits[1:], masks[1:])
    torch.testing.assert_close(both.total.sum(0)[2], second.total[0, 2])


def test_batch_dice_does_not_depend_on_gradient_accumulation(phantoms, tmp_path):
    def weights(name, **settings):
        settings |= TINY["segment-small"] | {"precision": "fp64", "batch_size": 3, "steps": 3}
        return weights_of(
            medloom.train("segment-small", phantoms, tmp_path / name, set=settings).run
        )

    whole = weights("whole")
    torch.testing.assert_close(weights("parts", micro_batch_size=1), whole, rtol=0, atol=1e-7)
    assert not weights("own", batch_dice=False)["heads.0.bias"].allclose(whole["heads.0.bias"])
