import hashlib

import pytest

from nexus.access.rights import ANYONE
from nexus.errors import InvalidRequest
from nexus.maintenance.retention import Retention
from nexus.service import files
from nexus.store.transitions.files import UPLOAD_SECONDS


def upload(pipeline, content):
    return files.receive_upload(pipeline.context, "", hashlib.sha256(content).hexdigest(), [content])


def with_file(content):
    return b'{"data": {"$file": "sha256:%s/data"}}' % content.sha256.encode()


def stored_keys(pipeline):
    return [key for key, _ in pipeline.context.objects.list()]


def test_an_upload_is_stored_once_and_goes_after_a_day_unless_a_run_has_it(pipeline):
    wanted, _, unwanted = (upload(pipeline, each) for each in (b"wanted", b"wanted", b"unwanted"))
    pipeline.submit(parameters=with_file(wanted))
    Retention(pipeline.context).step()
    assert len(stored_keys(pipeline)) == 2

    pipeline.clock.now += UPLOAD_SECONDS + 1
    Retention(pipeline.context).step()

    assert stored_keys(pipeline) == [wanted.key]
    with pytest.raises(InvalidRequest, match="Upload it first"):
        pipeline.submit(parameters=with_file(unwanted))


def test_uploading_again_mends_a_file_that_the_store_has_lost(pipeline):
    lost = upload(pipeline, b"precious")
    run = pipeline.run(pipeline.submit(parameters=with_file(lost)))
    pipeline.context.objects.delete(lost.key)

    assert files.missing_for(pipeline.context, ANYONE, [lost.sha256]) == [lost.sha256]
    upload(pipeline, b"precious")

    assert list(pipeline.context.objects.get(files.content_of(pipeline.context, run, lost.sha256).key)) == [
        b"precious"
    ]
