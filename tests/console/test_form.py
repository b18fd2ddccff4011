"""What is typed into a template's form arrives as it was meant, or is refused."""

import pytest
from playwright.sync_api import expect

from nexus.tables.cells import typed
from tests.support.manifests import template, write_manifests
from tests.support.processes import eventually

LONG = 12345678901234567891
PROPERTIES = {
    "rate": {"$ref": "#/$defs/per~1year"},
    "count": {"$ref": "#whole"},
    "seed": {"type": "integer", "default": LONG},
    "stream": {"enum": [1, LONG], "default": LONG},
    "greeting": {"type": "string", "default": "one\ntwo"},
}
ACCEPTED = [
    ("rate", "0,05", "0.05"),
    ("rate", "3.140", "3.140"),
    ("rate", "1 234,50", "1234.50"),
    ("rate", "-.10000000000000000001", "-0.10000000000000000001"),
    ("count", "10.0", "10"),
    ("count", "1.2e3", "1200"),
    ("count", f"0{LONG}", str(LONG)),
]
REFUSED = [
    ("rate", "5%", 'rate: "5%" is not a number.'),
    ("rate", "1,250", "rate: 1,250 may be 1250 or 1.250."),
    ("count", "1.000", "count: 1.000 may be 1.000 or 1000."),
    ("count", "2,5", 'count: "2,5" is not a whole number.'),
]


@pytest.fixture
def submit(page, server):
    definitions = {"per/year": {"type": "number"}, "other": {"$anchor": "whole", "type": "integer"}}
    schema = {"parameterSchema": {"properties": PROPERTIES, "$defs": definitions}}
    write_manifests(server.folder / "templates", template("typed", dispatch=schema))
    eventually(lambda: "typed" in server.template_names())

    def submit(texts):
        page.goto(f"{server.url}/#/templates")
        page.get_by_role("link", name="typed", exact=True).click()
        for label, text in texts.items():
            page.get_by_label(label).press_sequentially(text)
        page.get_by_role("button", name="Submit").click()

    return submit


def sent_by(submit, page, server, texts):
    submit(texts)
    page.wait_for_url("**/runs/*")
    return server.http.get(server.get(page.url.rpartition("/")[2])["payloadUri"])


def test_a_number_is_read_as_in_a_csv_file_and_keeps_its_digits(submit, page, server):
    for name, text, digits in ACCEPTED:
        in_a_file = typed(text, {"number" if name == "rate" else "integer"}, "," if "," in text else ".")

        assert f'"{name}":{digits},' in sent_by(submit, page, server, {name: text}).text
        assert bytes(in_a_file).decode() == digits


def test_defaults_arrive_unchanged(submit, page, server):
    assert sent_by(submit, page, server, {}).json() == {"seed": LONG, "stream": LONG, "greeting": "one\ntwo"}


def test_what_is_no_number_or_may_be_two_is_refused_by_name(submit, page, server):
    before = server.runs(algorithm="typed")
    for name, text, words in REFUSED:
        submit({name: text})
        expect(page.get_by_role("alert")).to_contain_text(words)
    submit({"Other parameters": '{"seed": 1}'})

    expect(page.get_by_role("alert")).to_contain_text("seed is given twice")
    assert server.runs(algorithm="typed") == before
