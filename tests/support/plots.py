"""A stand-in for matplotlib's axes, which otherwise take a third of a tiny run."""


class _Unplotted:
    def __call__(self, *_, **__):
        return self

    def __iter__(self):  # without it, `__getitem__` would make an endless sequence
        return iter(())

    __getattr__ = __getitem__ = __call__


def no_subplots(_figure, rows=1, columns=1, squeeze=True, **_):
    return _Unplotted() if squeeze else [[_Unplotted()] * columns] * rows
