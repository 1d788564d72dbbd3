"""What gives a command's labels: a classifier's own head, or the user's prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from medloom.commands.open_model import OpenModel
from medloom.core.errors import UserError
from medloom.data.classes import Classes
from medloom.io.files import shown
from medloom.io.volume import Array
from medloom.tasks.classifier import Classifier
from medloom.tasks.prompts import Prompt
from medloom.tasks.zero_shot import ZeroShot


@dataclass(frozen=True)
class Labeller:
    classes: Classes
    probabilities: Callable[[Sequence[Array] | Array], Array]
    """From the features of N cases to (N, classes)."""


def refuse_prompts(model: OpenModel | None, prompts: Sequence[Prompt], multi_label: bool) -> None:
    if model and model.info.task == "terms" and prompts:
        raise UserError(f"{shown(model.path)} is scored on the data's terms. Leave --prompt out.")
    if model and model.info.reads_terms:
        if multi_label:
            raise UserError("--multi-label is for labels. For masks that overlap, use --separate.")
    elif (prompts or multi_label) and not (model and model.info.task == "reports"):
        who = shown(model.path) if model else "--predictions"
        flag = "--prompt" if prompts else "--multi-label"
        raise UserError(
            f"{who} has labels of its own, and takes no {flag}. Leave that out, "
            "or give a model of ace-lora or SAT."
        )


def labeller_for(
    model: OpenModel, prompts: Sequence[Prompt] = (), multi_label: bool = False
) -> Labeller:
    """Without prompts, an image-text model is asked for the labels of its training table."""
    names = tuple(model.info.labels.values())
    if isinstance(network := model.network, Classifier):
        return Labeller(Classes(names, network.multi_label), network.probabilities)
    if not prompts:
        prompts, multi_label = [*map(Prompt, names)], multi_label or model.settings.multi_label
        if not (prompts and all(own.is_in_words for own in prompts)):
            raise UserError(
                f"{shown(model.path)} gives labels from words. Say what to look for, as in "
                '--prompt cardiomegaly --prompt "pleural effusion" --multi-label.'
            )
    zero_shot = ask(model, prompts, multi_label)
    return Labeller(zero_shot.classes, zero_shot.probabilities)


def ask(model: OpenModel, prompts: Sequence[Prompt], multi_label: bool) -> ZeroShot:
    embedder = model.text_embedder
    texts = [text for prompt in prompts for text in prompt.texts(embedder.settings.templates)]
    embedder.tokenizer.warn_of_cuts(texts, "prompts")
    with model.hardware.autocast():
        return ZeroShot.of(embedder, prompts, multi_label)
