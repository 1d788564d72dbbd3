"""Text prompts, which a user gives as a name or as `NAME=TEXT`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from medloom.core.errors import UserError, did_you_mean
from medloom.data.labels import label_key


@dataclass(frozen=True)
class Prompt:
    name: str
    fills_templates: bool = True
    typed: tuple[str, ...] = ()
    """The texts that the user typed, which are used without a template."""

    @property
    def is_in_words(self) -> bool:
        """Whether the name describes something. A table's classes may be numbers, or yes and no."""
        answers = ("yes", "no", "true", "false", "positive", "negative")
        return any(map(str.isalpha, self.name)) and label_key(self.name) not in answers

    def texts(self, templates: Sequence[str]) -> list[str]:
        words = self.name.replace("_", " ")
        templated = [
            template.replace("{}", words) for template in templates if self.fills_templates
        ]
        return [*templated, *self.typed]


def parse_prompts(arguments: str | Sequence[str] | None) -> list[Prompt]:
    """Returns one prompt for each name, in the order in which the names first appear."""
    prompts: dict[str, Prompt] = {}
    for words in [arguments] if isinstance(arguments, str) else arguments or ():
        if isinstance(arguments, Mapping) or not isinstance(words, str):
            raise UserError('prompts are a list of texts, such as ["edema", "big=A large heart."].')
        name, equals, text = (part.strip() for part in words.partition("="))
        if not name:
            name, equals = words.strip(), ""
        if not label_key(name) or (equals and not text):
            raise UserError(
                f"the prompt {words!r} is empty. Give a name, as in --prompt liver, "
                'or a name and its text, as in --prompt "heart=The heart is enlarged."'
            )
        prompt = prompts.get(label_key(name), Prompt(name, fills_templates=False))
        prompts[label_key(name)] = (
            replace(prompt, typed=(*prompt.typed, text))
            if equals
            else replace(prompt, fills_templates=True)
        )
    return [*prompts.values()]


def require_scorable(prompts: Sequence[Prompt], labels: Collection[str]) -> None:
    """Refuses a prompt for a label that the scored data does not have."""
    keys = {*map(label_key, labels)}
    for name in (prompt.name for prompt in prompts if label_key(prompt.name) not in keys):
        raise UserError(
            f"no scored case has the label {name}, so that prompt cannot be scored. "
            f"{did_you_mean(name, labels)}\n"
            'To reword a label, write --prompt "LABEL=your words".'
        )
