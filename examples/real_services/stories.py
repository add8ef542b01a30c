"""Five trips. Each story yields a report wherever there is something to see."""

from collections.abc import Iterator

from amends import Orchestrator, Report

from .traveller import Traveller

END_OF_MAIL = b"\r\n.\r\n"


def lost_replies(orchestrator: Orchestrator, traveller: Traveller) -> Iterator[Report]:
    """The replies to the new event and to the charge are lost. Each still happens once."""
    traveller.servers.caldav.drop_reply_to(b"PUT /")
    traveller.servers.stripe.drop_reply_to(b"POST /v1/charges")
    yield orchestrator.run(traveller.saga, traveller.trip())


def declined_card(orchestrator: Orchestrator, traveller: Traveller) -> Iterator[Report]:
    """The card is declined with a 402, so the event is removed."""
    trip = traveller.trip(card="pm_card_chargeCustomerFail")
    yield orchestrator.run(traveller.saga, trip, check=False)


def lost_refund(orchestrator: Orchestrator, traveller: Traveller) -> Iterator[Report]:
    """A booked trip is undone, and the replies to the refund and to the removal are lost."""
    booked = orchestrator.run(traveller.saga, traveller.trip())
    traveller.servers.stripe.drop_reply_to(b"POST /v1/refunds")
    traveller.servers.caldav.drop_reply_to(b"DELETE /")
    orchestrator.undo(booked.run_id, by="traveller")
    yield from orchestrator.recover()


def edited_event(orchestrator: Orchestrator, traveller: Traveller) -> Iterator[Report]:
    """An attendee edits the event before the trip is undone. Then ops has it removed anyway."""
    booked = orchestrator.run(traveller.saga, traveller.trip())
    traveller.rename_event(str(booked.steps["calendar"].external_id), "Dinner with the client")
    orchestrator.undo(booked.run_id, by="traveller")
    yield from orchestrator.recover()
    orchestrator.resolve(booked.run_id, "calendar", "force", by="ops")
    yield from orchestrator.recover()


def lost_mail(orchestrator: Orchestrator, traveller: Traveller) -> Iterator[Report]:
    """The reply to the mail is lost, and SMTP cannot be asked. Then ops says that it arrived."""
    traveller.servers.smtp.drop_reply_to(END_OF_MAIL)
    stuck = orchestrator.run(traveller.saga, traveller.trip(), check=False)
    yield stuck
    orchestrator.resolve(stuck.run_id, "mail", "happened", by="ops")
    yield from orchestrator.recover()


STORIES = [lost_replies, declined_card, lost_refund, edited_event, lost_mail]
