"""A real mail server, which keeps what it receives."""

import email
import email.policy
from contextlib import contextmanager

from aiosmtpd.controller import Controller

from tests.support.processes import free_ports


class Mailbox:
    def __init__(self):
        self.messages, self.refusals = [], []

    async def handle_DATA(self, server, session, envelope):
        if self.refusals:
            return self.refusals.pop(0)
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        message.recipients = envelope.rcpt_tos
        self.messages.append(message)
        return "250 OK"


@contextmanager
def mail_server(**options):
    """Yield a mailbox whose server answers with each of its `refusals`, and then takes every message."""
    mailbox, (port,) = Mailbox(), free_ports(1)
    controller = Controller(
        mailbox, "127.0.0.1", port, server_hostname="localhost", ready_timeout=30, **options
    )
    controller.start()
    mailbox.port, mailbox.url = port, f"smtp://127.0.0.1:{port}"
    try:
        yield mailbox
    finally:
        controller.stop()
