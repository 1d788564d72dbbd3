"""Where in an image a prompt matched, the same for a run and for an evaluation."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from medloom.io.volume import Array
from medloom.report.label_figures import heatmap_figure
from medloom.report.page import Section
from medloom.tasks.features import ImageEmbedder
from medloom.tasks.image_text import ImageTextNetwork
from medloom.tasks.label_metrics import Predictions
from medloom.tasks.zero_shot import ZeroShot

MOST_MAPS = 12
ABOUT = (
    "For each label, the case that has it and matched its prompt best. Red marks the patches that "
    "raise the match, by its gradient. A map shows what the model used, not where a finding is."
)


def match_section(
    embedder: ImageEmbedder,
    zero_shot: ZeroShot,
    predictions: Predictions,
    names: Sequence[str],
    input_of: Callable[[int], Array],
) -> Section:
    """`names` are the cases'; `input_of` gives one as the network takes it."""
    network, figures = embedder.encoder, []
    assert isinstance(network, ImageTextNetwork)
    for column in np.flatnonzero((predictions.truth == 1).any(0))[:MOST_MAPS].tolist():
        probabilities = predictions.probabilities[:, column]
        case = int(np.where(predictions.truth[:, column] == 1, probabilities, -1).argmax())
        pixels = input_of(case)
        [image] = embedder.as_batch([pixels])
        matches = network.match_map(image, torch.from_numpy(zero_shot.contrast(column)).to(image))
        caption = f"{names[case]}, with the probability {probabilities[case]:.2f}"
        title = predictions.classes.names[column]
        figures.append(heatmap_figure(title, caption, pixels, matches.float().cpu().numpy()))
    return Section("Where the prompts matched", ABOUT, figures=figures, figure_rem=16)
