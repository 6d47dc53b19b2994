from celery import chain, chord, group, signature

from anchorbeat.model import canvas
from anchorbeat.model.header import HEADER, stamped

HEADERS = {HEADER: {"id": "id", "entry": "job"}}
A, B, C, D = map(signature, "abcd")


def stamped_options(original):
    return [task["options"] for task in canvas.tasks(stamped(original, "id", HEADERS))]


def test_every_sending_of_a_run_has_the_same_ids_and_the_last_task_has_the_runs():
    original = chain(A, chord([B, C], D))
    ids = [options["task_id"] for options in stamped_options(original)]
    assert ids == [options["task_id"] for options in stamped_options(original)]
    assert len(set(ids)) == 4 and ids[-1] == "id"
    assert not any("headers" in task["options"] for task in canvas.tasks(original))


def test_each_step_knows_the_steps_that_its_failure_would_cancel():
    def later(original):
        return [options["headers"][HEADER]["later"] for options in stamped_options(original)]

    assert later(chain(A, B, C)) == [[1, 2], [2], []]
    assert later(group(A, B)) == [[], []]
    assert later(chord([A, B], C)) == [[2], [2], []]
