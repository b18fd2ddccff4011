from nexus.api.app import create_routes
from tests.references.markdown import code, table

SECTIONS = {
    "/algorithm/": "Upstream's routes",
    "/data/": "Signed addresses",
    "/attempts/": "Signed addresses",
    "/": "Routes",
}


def kind_of(schema):
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2]
    if "anyOf" in schema:
        return " or ".join(kind_of(each) for each in schema["anyOf"] if each.get("type") != "null")
    if schema.get("type") == "array":
        return f"list of {kind_of(schema.get('items', {}))}"
    return "bytes" if schema.get("format") == "binary" else schema.get("type", "any")


def body_of(message):
    return " or ".join(
        kind_of(each["schema"]) if media_type in ("application/json", "*/*") else code(media_type)
        for media_type, each in message.get("content", {}).items()
    )


def row(method, path, operation):
    status, reply = next(iter(operation["responses"].items()))
    named = [code(each["name"]) for each in operation.get("parameters", ()) if each["in"] != "path"]
    return [
        code(f"{method.upper()} {path}"),
        "".join(role for each in operation["security"] for role in each["token"]),
        ", ".join(filter(None, [body_of(operation.get("requestBody", {})), *named])),
        f"{status} {body_of(reply)}",
        operation["description"],
    ]


def fields_of(schema):
    if "enum" in schema:
        return "One of " + code(*schema["enum"])
    is_plain = ("string", "integer", "number", "boolean", "any")
    return ", ".join(
        code(name) + ("" if (kind := kind_of(field)) in is_plain else f" ({kind})")
        for name, field in schema["properties"].items()
    )


def blocks():
    document, sections = create_routes().openapi(), {}
    for path, operations in document["paths"].items():
        title = next(title for prefix, title in SECTIONS.items() if path.startswith(prefix))
        sections.setdefault(title, []).extend(row(method, path, each) for method, each in operations.items())
    yield "# Routes and bodies"
    yield (
        "[Call the HTTP API](../how-to/call-the-api.md) explains how to use these routes, "
        "and [Control access](../how-to/control-access.md#roles) explains the roles."
    )
    for title, rows in sections.items():
        yield f"## {title}"
        yield table(["Route", "Role", "Takes", "Gives", "Meaning"], rows)
    yield "## Bodies"
    schemas = sorted(document["components"]["schemas"].items())
    yield table(["Name", "Fields"], ([name, fields_of(schema)] for name, schema in schemas))
