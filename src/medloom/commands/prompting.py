"""Which models take prompts, and asking an image-text model."""

from collections.abc import Sequence

from medloom.commands.open_model import OpenModel
from medloom.core.errors import UserError
from medloom.io.files import pretty_path
from medloom.tasks.prompts import Prompt
from medloom.tasks.zero_shot import ZeroShot


def refuse_prompts(model: OpenModel | None, prompts: Sequence[Prompt], multi_label: bool) -> None:
    if model and model.info.task == "terms" and prompts:
        raise UserError(
            f"{pretty_path(model.path)} is scored on the data's terms. Leave --prompt out."
        )
    if model and model.info.reads_terms:
        if multi_label:
            raise UserError("--multi-label is for labels. For masks that overlap, use --separate.")
    elif (prompts or multi_label) and not (model and model.info.task == "reports"):
        who = pretty_path(model.path) if model else "--predictions"
        flag = "--prompt" if prompts else "--multi-label"
        raise UserError(
            f"{who} has labels of its own, and takes no {flag}. Leave that out, "
            "or give a model of ace-lora or SAT."
        )


def own_prompts(model: OpenModel) -> list[Prompt]:
    """The labels of an image-text model's training table."""
    prompts = [*map(Prompt, model.info.labels.values())]
    if not (prompts and all(own.is_in_words for own in prompts)):
        raise UserError(
            f"{pretty_path(model.path)} gives labels from words. Say what to look for, as in "
            '--prompt cardiomegaly --prompt "pleural effusion" --multi-label.'
        )
    return prompts


def ask(model: OpenModel, prompts: Sequence[Prompt], multi_label: bool) -> ZeroShot:
    embedder = model.text_embedder
    texts = [text for prompt in prompts for text in prompt.texts(embedder.settings.templates)]
    embedder.tokenizer.warn_of_truncation(texts, "prompts")
    with model.hardware.autocast():
        return ZeroShot.of(embedder, prompts, multi_label)
