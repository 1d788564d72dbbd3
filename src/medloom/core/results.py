"""What a command returns."""


class Result:
    """A notebook shows it as the command line prints it."""

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": str(self)}


class Text(Result, str):
    pass
