"""What the tests on the simulated device run there. Its processes must be able to import it."""

from functools import partial
from unittest.mock import patch

import numpy as np
import torch

import medloom
from medloom.engine.batches import load_steps
from medloom.engine.hardware import Hardware
from medloom.engine.trainer import Trainer

from support.phantoms import TINY, voxels_of
from support.reports import read_rows
from support.runs import crashing_at, training_of
from support.simulated_gpu import simulated_gpu


def train_with_a_crash(recipe, data, out, settings):
    with crashing_at(2):
        medloom.train(recipe, data, out, set=settings)
    return medloom.train(recipe, data, out, set=settings).run


def outputs_of(recipe, run, data, out, **hardware):
    """Returns the model's embeddings, and its metrics and predictions if it makes any."""
    scans = data[-1] if isinstance(data, list) else data
    medloom.embed(run, scans, out / "scans.npz", **hardware)
    outputs = {"embeddings": np.load(out / "scans.npz")["embeddings"]}
    if recipe.startswith(("byol", "simsiam", "sat-knowledge")) or "decoder_width" in TINY[recipe]:
        return outputs
    is_prompted = recipe.startswith(("sat", "ace"))
    prompt = ["left box", "right box"] if is_prompted else None
    outputs["metrics"] = medloom.evaluate(run, scans, split="val", **hardware).metrics
    medloom.predict(run, scans, out / "predicted", prompt=prompt, **hardware)
    if (table := out / "predicted" / "predictions.csv").exists():
        last_cells = [[*row.values()][-1] for row in read_rows(table)]
        return outputs | {"numbers": np.array(last_cells, float)}
    masks = sorted((out / "predicted").glob("*.nii.gz"))
    return outputs | {"masks": np.concatenate([voxels_of(mask).ravel() for mask in masks])}


def two_steps(recipe, data, settings):
    """Returns the second step's gradients and operations, and the buckets sent before its end."""
    training, sent = training_of(recipe, data, settings), []
    with simulated_gpu() as gpu, patch("medloom.engine.exchange.BUCKET_BYTES", 2**14):
        hardware = Hardware(torch.device("cuda", 0), settings["precision"])
        trainer = Trainer(training, training.config, hardware)
        first, second = load_steps(training, training.config, range(2))
        trainer.update(first, 0, 2)
        for exchange in trainer._exchanges.values():
            exchange.finish = partial(_count_and_finish, exchange, sent)
        gpu.reset()
        trainer.update(second, 1, 2)
        operations, weights = gpu.ops.total(), trainer.network.named_parameters()
        gradients = {key: own.grad.cpu() for key, own in weights if own.grad is not None}
    return gradients, operations, sum(sent)


def _count_and_finish(exchange, sent):
    sent.append(len(exchange._sent))
    type(exchange).finish(exchange)


def predict_with_little_memory(recipe, run, scans, out, fraction):
    """The device has this fraction of the memory that the prediction would take."""
    prompt = ["left box", "right box"] if recipe.startswith("sat") else None
    predict = partial(medloom.predict, run, scans, prompt=prompt, precision="fp32")
    with simulated_gpu() as gpu:
        predict(out=out / "ample")
        limit, failures = fraction * gpu.peak, []

        def refuse(*_):
            if gpu.held > limit:
                failures.append(gpu.held)
                raise torch.OutOfMemoryError("CUDA out of memory")

        gpu.watch = refuse
        predict(out=out / "little")
    return len(failures)
