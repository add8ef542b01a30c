"""An application's own classes, as values that steps take and return."""

import dataclasses
from decimal import Decimal

from pydantic import BaseModel


class Contact(BaseModel):
    email: str | None = None
    phone: str | None = None


class WorkContact(Contact):
    desk: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Seat:
    row: int
    price: Decimal
