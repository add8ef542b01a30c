"""A document service with versions, which other people edit too."""

from typing import Any

from pydantic import BaseModel

from amends import Compensation, compensable


class Page(BaseModel):
    id: str
    text: str
    etag: int


class Wiki:
    """One page. It takes any write, so only the caller's care protects other people's edits."""

    def __init__(self) -> None:
        self.page: Page | None = None
        self.writes: list[str | None] = []
        self.lose_next_reply = False

    def read(self) -> Page | None:
        return self.page

    def write(self, text: str | None) -> Any:
        self.writes.append(text)
        self.page = None if text is None else Page(id="page-1", text=text, etag=len(self.writes))
        if self.lose_next_reply:
            self.lose_next_reply = False
            raise ConnectionError("reply lost")
        return self.page

    def creator(self, **undo: Any) -> Any:
        def delete() -> None:
            self.write(None)

        @compensable(compensate=self._guarded(delete, undo), external_id=lambda result: result.id)
        def create() -> Page:
            return self.write("draft")

        return create

    def updater(self, text: str = "final", **undo: Any) -> Any:
        def restore(snapshot: Page) -> Page:
            return self.write(snapshot.text)

        @compensable(
            compensate=self._guarded(restore, undo),
            snapshot=self.read,
            external_id=lambda result: result.id,
        )
        def update() -> Page:
            return self.write(text)

        return update

    def _guarded(self, compensation: Any, options: dict[str, Any]) -> Compensation:
        return Compensation(compensation, **{"reread": self.read, "version": "etag", **options})
