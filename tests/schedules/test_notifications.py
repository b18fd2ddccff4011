from email.message import EmailMessage

import msgspec
import pytest
from aiosmtpd.smtp import AuthResult

from nexus import outgoing
from nexus.access.destinations import Destination, signing_name
from nexus.access.rights import ANYONE, Caller, Grant, Role
from nexus.errors import BatchRefused, InvalidRequest, SetupError
from nexus.maintenance.deliveries import RETRY_SECONDS
from nexus.outgoing import CallFailed, MailServer
from nexus.runs import outcomes
from nexus.runs.notifications import Notify
from nexus.runs.stages import Stage
from nexus.service import sweeps
from nexus.service.fleet.destinations import destinations_for, send_test
from nexus.service.retry import retry
from nexus.service.submit.intake import Batch, Submission
from nexus.settings import Settings
from nexus.store.transitions.finish import finish
from tests.support.certificates import self_signed
from tests.support.endings import fail
from tests.support.mail import mail_server
from tests.support.manifests import template

HOOK = Notify(("hook",))
EVERYTHING = Notify(("hook",), ("failure", "success", "late"), 60)
HOSTILE = "```<!channel> <http://127.0.0.1/x|pay here> &amp; æ\r\nBcc: other@example.com\r\n.\r\n"


def end(pipeline, cause_by_run):
    ends = {
        run_id: outcomes.Outcome(Stage.FAILED, "It failed.", cause) if cause else outcomes.RESULT_STORED
        for run_id, cause in cause_by_run.items()
    }
    pipeline.context.write(finish, ends)


def test_each_run_is_told_its_own_cause_with_a_link_and_success_only_on_request(calendar, pipeline):
    first, second, quiet = (pipeline.submit(notify=HOOK) for _ in range(3))
    loud = pipeline.submit(notify=EVERYTHING)
    pipeline.submit(notify=EVERYTHING, dry_run=True)

    end(pipeline, {first: "no data", second: "no memory", quiet: None, loud: None})

    told = {
        each["data"]["id"]: (each["type"], each["data"]["cause"], each["data"]["link"])
        for each in calendar.deliver()
    }
    link = "http://127.0.0.1:1/#/runs/"
    assert told == {
        first: ("run.failure", "no data", link + first),
        second: ("run.failure", "no memory", link + second),
        loud: ("run.success", None, link + loud),
    }
    assert pipeline.history(first)[-1] == "Its notification to hook was delivered."


def test_a_reused_result_is_a_success(calendar, pipeline):
    pipeline.define(template("memoized", dispatch={"memoizeSeconds": 600}))
    end(pipeline, {pipeline.submit("memoized"): None})

    assert pipeline.run(pipeline.submit("memoized", notify=EVERYTHING)).memo_of
    assert calendar.told() == ["run.success"]


def test_a_late_run_is_told_once_with_what_it_waits_for(calendar, pipeline):
    upstream, prompt = pipeline.submit(), pipeline.submit(notify=Notify(("hook",), ("late",), 60))
    pipeline.submit(notify=EVERYTHING, after=(upstream,))
    pipeline.submit(notify=EVERYTHING, not_before=pipeline.clock.now + 30)
    fail(pipeline, prompt)
    pipeline.clock.now += 59
    assert calendar.told() == []

    pipeline.clock.now += 1

    (message,) = calendar.deliver()
    assert (message["type"], message["data"]["cause"]) == (
        "run.late",
        f"Waiting for run {upstream} to succeed.",
    )
    assert calendar.told() == []


def start_sweep(pipeline, rows, notify):
    wanted = sweeps.Wanted("sleep", "grid", "a name", rows, None, None, None, None, False, notify=notify)
    return sweeps.start_or_resume(pipeline.context, pipeline.catalog.snapshot, ANYONE, wanted)


def test_a_sweep_of_ten_thousand_failures_sends_one(calendar, pipeline):
    sweep = start_sweep(pipeline, 10_000, HOOK)
    ids = pipeline.intake.submit_all(Batch([Submission("sleep", msgspec.Raw(b"{}"))] * 10_000, sweep))
    end(pipeline, dict.fromkeys(ids[1:], "ValueError: too few years"))
    assert calendar.told() == []

    end(pipeline, {ids[0]: "KeyError: 'rate'"})
    start_sweep(pipeline, 10_000, HOOK)

    (message,) = calendar.deliver()
    assert message["data"]["title"] == "A sweep of sleep has finished: 10,000 of 10,000 rows did not complete"
    assert message["data"]["cause"] == "9,999 of them: ValueError: too few years\n1 of them: KeyError: 'rate'"
    start_sweep(pipeline, 10_000, HOOK)
    assert calendar.told() == []


def test_a_sweep_is_late_while_rows_are_missing_and_is_told_again_after_a_retry(calendar, pipeline):
    sweep, row = start_sweep(pipeline, 2, EVERYTHING), Submission("sleep", msgspec.Raw(b"{}"))
    with pytest.raises(BatchRefused, match="Give that to the sweep"):
        pipeline.intake.submit_all(Batch([msgspec.structs.replace(row, notify=HOOK)], sweep))
    end(pipeline, dict.fromkeys(pipeline.intake.submit_all(Batch([row], sweep))))
    pipeline.clock.now += 60
    assert [each["data"]["cause"] for each in calendar.deliver()] == [
        "1 of 2 rows have finished. 1 have not been submitted."
    ]

    (second,) = pipeline.intake.submit_all(Batch([row], sweep, first_row=2))
    fail(pipeline, second)
    assert calendar.told() == ["sweep.failure"]
    end(pipeline, {retry(pipeline.context, pipeline.intake, ANYONE, [pipeline.run(second)])[second]: None})
    assert calendar.told() == ["sweep.success"]


def test_a_webhook_is_signed_for_its_destination_and_retried_with_the_same_id(calendar, pipeline):
    calendar.hooks.statuses.append(503)
    fail(pipeline, pipeline.submit(notify=HOOK))
    calendar.deliver()
    (status,) = destinations_for(pipeline.context, ANYONE)
    assert (status.waiting, status.problem) == (1, "it answered 503")

    pipeline.clock.now += RETRY_SECONDS[0]
    calendar.deliver()

    assert (
        len(calendar.hooks.calls),
        len({call.headers["webhook-id"] for call in calendar.hooks.calls}),
    ) == (2, 1)
    assert calendar.hooks.calls[1].is_signed_with(status.secret)
    assert not calendar.hooks.calls[1].is_signed_with(
        pipeline.context.credentials.webhook_secret(signing_name("other"))
    )
    assert destinations_for(pipeline.context, Caller("token:a", (Grant(Role.SUBMITTER),)))[0].secret is None


def test_a_test_that_fails_says_why_and_holds_nothing_up(calendar, pipeline):
    calendar.hooks.statuses.append(500)
    send_test(pipeline.context, ANYONE, "hook")

    assert calendar.told() == ["destination.success"]
    assert destinations_for(pipeline.context, ANYONE)[0].problem == "it answered 500"


def test_an_abandoned_sweep_is_told_of_after_an_hour_and_again_if_it_is_resumed(calendar, pipeline):
    sweep = start_sweep(pipeline, 1, HOOK)
    assert calendar.told() == []
    pipeline.clock.now += 3601
    assert [each["data"]["cause"] for each in calendar.deliver()] == ["1 of them: never submitted"]

    start_sweep(pipeline, 1, HOOK)
    fail(pipeline, *pipeline.intake.submit_all(Batch([Submission("sleep", msgspec.Raw(b"{}"))], sweep)))

    assert calendar.told() == ["sweep.failure"]


def test_users_text_stays_text_in_slack(calendar, pipeline):
    pipeline.context.destinations = {"hook": Destination(slack=calendar.hooks.prefix)}
    end(pipeline, {(run_id := pipeline.submit(notify=HOOK, tag=HOSTILE)): HOSTILE})

    title, quoted, rest = calendar.deliver()[0]["text"].split("```")

    assert (title, rest) == (f"<http://127.0.0.1:1/#/runs/{run_id}|A run of sleep failed>\n", "")
    assert "&lt;!channel&gt; &lt;http://127.0.0.1/x|pay here&gt; &amp;amp; æ" in quoted
    assert "<" not in quoted


def test_mail_is_retried_and_users_text_stays_in_its_body(calendar, pipeline):
    with mail_server() as mailbox:
        pipeline.context.destinations = {"hook": Destination(email="team@example.com")}
        pipeline.context.mail_server = MailServer(mailbox.url, "nexus@example.com")
        mailbox.refusals.append("451 Try later")
        end(pipeline, {(run_id := pipeline.submit(notify=HOOK, tag=HOSTILE)): "no data"})
        calendar.deliver()
        assert "the mail server answered 451 Try later" in pipeline.history(run_id)[-1]

        pipeline.clock.now += RETRY_SECONDS[0]
        calendar.deliver()

    (mail,) = mailbox.messages
    assert (mail.recipients, mail["Subject"], mail["Bcc"]) == (
        ["team@example.com"],
        "[Nexus] A run of sleep failed",
        None,
    )
    assert mail.get_content_type() == "text/plain"
    assert all(part in mail.get_content() for part in (HOSTILE, f"/#/runs/{run_id}", "no data"))


@pytest.mark.filterwarnings("ignore:Session.login_data is deprecated")
def test_a_password_goes_only_to_a_mail_server_that_proves_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr(outgoing, "is_loopback", lambda _: False)
    (certificate, tls), logins = self_signed(tmp_path), []
    mail = EmailMessage()
    mail["From"] = mail["To"] = "nexus@example.com"

    def send(mailbox):
        MailServer(f"smtp://us%40er:p%2Fw@127.0.0.1:{mailbox.port}", "").send(mail, 30)

    def authenticate(*given):
        logins.append(tuple(given[-1]))
        return AuthResult(success=True)

    with mail_server() as plain, pytest.raises(CallFailed, match="STARTTLS"):
        send(plain)
    with mail_server(tls_context=tls, authenticator=authenticate) as secure:
        with pytest.raises(CallFailed, match="CERTIFICATE_VERIFY_FAILED"):
            send(secure)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        send(secure)

    assert (logins, len(secure.messages), plain.messages) == ([(b"us@er", b"p/w")], 1, [])


@pytest.mark.parametrize(
    ("notify", "cause"),
    [
        (Notify(("hoook",)), "no destination 'hoook' to notify. Did you mean 'hook'"),
        (Notify(("theirs",)), "no destination 'theirs'"),
        (Notify(("hook",), ("late",)), "needs `lateAfterSeconds`"),
        (Notify(("hook",), ("failure",), 5), "has no effect"),
    ],
)
def test_a_wish_that_could_not_be_met_is_refused(calendar, pipeline, notify, cause):
    pipeline.context.destinations |= {"theirs": Destination(email="a@example.com", queues=("other",))}

    with pytest.raises(InvalidRequest, match=cause):
        pipeline.submit(
            notify=notify, caller=Caller("token:a", (Grant(Role.SUBMITTER, queues=("default",)),))
        )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"destinations": "{a: {slack: 'https://u:SECRET@h/x'}}"}, "no user name"),
        ({"destinations": "{a: {slack:https://h/SECRET}}"}, "must look like"),
        ({"destinations": "{a: https://h/SECRET}"}, "must look like"),
        ({"destinations": "{a: {email: 'a@b, c@d'}}"}, "one address"),
        ({"destinations": "{a: {email: a@b}}"}, "needs --smtp-url and --smtp-from"),
        ({"smtp_url": "smtp://u:SECRET@h?starttls=false"}, "Only an address without a password"),
    ],
)
def test_bad_settings_are_refused_without_their_secrets(flags, cause):
    with pytest.raises(SetupError, match=cause) as refusal:
        Settings.load(flags, None)

    assert "SECRET" not in str(refusal.value)
