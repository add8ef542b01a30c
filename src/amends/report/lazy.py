"""A pydantic model whose fields are worked out when they are first read."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel

_FIELDS = vars(BaseModel)["__dict__"]  # This reaches an instance's own dictionary, past the property below.


class LazyModel(BaseModel):
    """A model that is built on first use.

    Pydantic compares, copies, pickles and dumps a model through `__dict__`, so reading that builds the model too.
    """

    __slots__ = ("_build",)

    @classmethod
    def _lazily(cls, build: Callable[[], Self], known: dict[str, Any]) -> Self:
        """Returns a model with the `known` fields, which calls `build` once anything else is asked of it."""
        model = cls.__new__(cls)
        _FIELDS.__set__(model, known)
        _BUILD.__set__(model, build)
        return model

    def _fields(self) -> dict[str, Any]:
        if (build := getattr(self, "_build", None)) is not None:
            state = build().__getstate__()
            self.__setstate__({**state, "__dict__": state["__dict__"] | _FIELDS.__get__(self)})
            _BUILD.__set__(self, None)
        fields: dict[str, Any] = _FIELDS.__get__(self)
        return fields

    if not TYPE_CHECKING:  # A type checker must go on finding misspelt fields.
        __dict__ = property(_fields, _FIELDS.__set__)

        def __getattr__(self, name: str) -> Any:
            if name != "_build":
                self._fields()
            return object.__getattribute__(self, name)


_BUILD = vars(LazyModel)["_build"]
