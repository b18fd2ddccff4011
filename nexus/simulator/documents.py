"""The YAML files that a simulation is given."""

from pathlib import Path

from nexus.errors import InvalidRequest
from nexus.templates.documents import fault_of, load_all
from nexus.templates.fields import refusal

MAX_FILE_BYTES = 32 << 20


def read_documents(path: Path) -> list[object]:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise InvalidRequest(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB.")
    try:
        documents = load_all(content)
    except Exception as error:
        raise refusal(str(path), [fault_of(error)]) from None
    if not documents:
        raise InvalidRequest(f"{path} is empty.")
    return documents
