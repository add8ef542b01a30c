"""One traveller's accounts on the three servers, and what those servers say is in them."""

import mailbox
from contextlib import ExitStack
from datetime import date
from typing import Any

import httpx
import vobject

from .proxy import HOST
from .saga import list_all, trip_saga, write_event
from .servers import Servers

DAY = date(2030, 3, 1)


class Traveller(ExitStack):
    """A context manager, which closes its HTTP clients."""

    def __init__(self, servers: Servers, name: str) -> None:
        super().__init__()
        self.servers = servers
        self.email = f"{name}@example.com"
        self.calendar = self._client(servers.caldav.port, f"/{name}/trips/", auth=(name, "any"))
        self.stripe = self._client(servers.stripe.port, "/v1/", auth=("sk_test_example", ""))
        self.saga = trip_saga(self.calendar, self.stripe, (HOST, servers.smtp.port))

        self.calendar.request("MKCALENDAR", "").raise_for_status()
        customer = self.stripe.post("customers", data={"email": self.email})
        self.customer: str = customer.raise_for_status().json()["id"]

    def _client(self, port: int, path: str, auth: tuple[str, str]) -> httpx.Client:
        url = f"http://{HOST}:{port}{path}"
        return self.enter_context(httpx.Client(base_url=url, auth=auth, trust_env=False))

    def trip(self, card: str = "pm_card_visa") -> dict[str, Any]:
        payment = {"customer": self.customer, "card": card, "cents": 95000}
        return {"city": "Osaka", "day": DAY, "email": self.email, **payment}

    def rename_event(self, uid: str, title: str) -> None:
        write_event(self.calendar, uid, title, DAY, {"If-Match": "*"})

    def events(self) -> list[str]:
        document = vobject.readOne(self.calendar.get("").raise_for_status().text)
        return [event.summary.value for event in document.contents.get("vevent", [])]

    def payments(self) -> list[int]:
        """Cents, negative for a refund."""
        amounts = []
        for charge in list_all(self.stripe, "charges", customer=self.customer):
            if charge["paid"]:
                refunds = list_all(self.stripe, "refunds", charge=charge["id"])
                amounts += [charge["amount"], *(-refund["amount"] for refund in refunds)]
        return amounts

    def inbox(self) -> list[str]:
        delivered = mailbox.Maildir(self.servers.maildir)
        return sorted(mail["Subject"] for mail in delivered if mail["To"] == self.email)

    def __str__(self) -> str:
        return f"radicale     {self.events()}\nlocalstripe  {self.payments()}\naiosmtpd     {self.inbox()}"
