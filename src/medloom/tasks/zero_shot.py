"""Labels from prompts: an image's embedding against each prompt's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from medloom.data.classes import Classes
from medloom.data.labels import label_key
from medloom.io.volume import Array
from medloom.tasks.image_text import TextEmbedder
from medloom.tasks.prompts import Prompt

NAMES_FOR_NORMAL = ("normal", "no finding", "no findings", "healthy")


@dataclass(frozen=True)
class ZeroShot:
    classes: Classes
    directions: Array
    """(classes, E). A logit is an embedding's product with one."""

    @classmethod
    def of(cls, embed: TextEmbedder, prompts: Sequence[Prompt], multi_label: bool) -> "ZeroShot":
        """A finding by itself stands against "No Finding": reports deny findings by their names."""
        settings, multi_label = embed.settings, multi_label or len(prompts) == 1

        def vector(prompt: Prompt) -> Array:
            return embed.of_class(prompt.texts(settings.templates)).astype(np.float64)

        directions = np.array([vector(prompt) for prompt in prompts])
        if multi_label:
            normal, abnormal = (vector(Prompt(own)) for own in (settings.normal, settings.abnormal))
            of_normal = {*NAMES_FOR_NORMAL, label_key(settings.normal)}
            for direction, own in zip(directions, prompts, strict=True):
                if label_key(own.name) not in of_normal:
                    direction -= normal
                else:  # reports say "normal" of single organs, even in the ill
                    direction[:] = (direction if own.typed else normal) - abnormal
        classes = Classes(tuple(prompt.name for prompt in prompts), multi_label)
        return cls(classes, embed.network.scale.item() * directions)

    def probabilities(self, embeddings: Sequence[Array] | Array) -> Array:
        """(N, classes), from the images' embeddings."""
        logits = np.reshape(embeddings, (-1, self.directions.shape[1])) @ self.directions.T
        return expit(logits) if self.classes.multi_label else softmax(logits, axis=1)

    def contrast(self, column: int) -> Array:
        """The direction that speaks for one class; for a rival, against the others' mean."""
        return self.directions[column] - (
            0 if self.classes.multi_label else self.directions.mean(0)
        )
