from urllib.parse import parse_qsl, urlsplit

import pytest

from nexus.credentials import Credentials, SigningKeys
from nexus.errors import Forbidden, SetupError
from nexus.runs.records import AttemptId

OLD, NEW = "o" * 32, "n" * 32
ATTEMPT = AttemptId("run", 1)


def credentials(*keys):
    return Credentials(SigningKeys(keys), lambda: "http://server/")


def query_of(url):
    return dict(parse_qsl(urlsplit(url).query))


def test_a_link_works_until_it_expires():
    query = query_of(credentials(OLD).link("/a", now=1000, valid_for=60, checksum="c=="))

    credentials(OLD).check_link("/a", query, now=1060)
    with pytest.raises(Forbidden, match="expired"):
        credentials(OLD).check_link("/a", query, now=1062)


@pytest.mark.parametrize("field", ["chk", "from", "to", "tid", "sig"])
@pytest.mark.parametrize("value", ["2000", "", "é", "9" * 30])
def test_no_part_of_a_link_can_be_changed(field, value):
    query = query_of(credentials(OLD).link("/a", now=1000, valid_for=60, checksum="c=="))

    with pytest.raises(Forbidden, match="signature"):
        credentials(OLD).check_link("/a", query | {field: value}, now=1000)


def test_a_token_outlives_a_rotation_until_its_key_is_dropped():
    token = credentials(OLD).access_for("a", ATTEMPT).token

    assert credentials(NEW, OLD).attempt_of_token(token) == ATTEMPT
    with pytest.raises(Forbidden):
        credentials(NEW).attempt_of_token(token)


def test_a_proof_is_good_for_one_attempt_and_one_purpose():
    server = credentials(OLD)
    access = server.access_for("a", ATTEMPT)
    query = query_of(access.payload_url)

    assert server.attempt_of_payload_link("run", query) == ATTEMPT
    with pytest.raises(Forbidden):
        server.attempt_of_payload_link("other", query)
    with pytest.raises(Forbidden):
        server.attempt_of_token(access.token.replace(".run.1.", ".run.2."))
    with pytest.raises(Forbidden):
        server.attempt_of_token(f"{access.token.rpartition('.')[0]}.{query['sig']}")


def test_the_key_file_is_made_once_and_is_private(tmp_path):
    path = tmp_path / "keys"

    assert SigningKeys.from_file(path).current_id == SigningKeys.from_file(path).current_id
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_text("short")
    with pytest.raises(SetupError, match="32 characters"):
        SigningKeys.from_file(path)
