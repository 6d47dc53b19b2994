"""`when` and `for_each` in the threads of a real beat."""

from anchorbeat.beat.threads import MOST_THREADS


def test_more_hanging_callables_than_threads_hold_up_no_other_entry(project):
    source = f"""
    from celery import current_app

    def hangs(run):
        note("hangs")
        time.sleep(600)

    def quick(run):
        note("quick", app=current_app.main)

    for number in range({2 * MOST_THREADS}):
        app.add_periodic_task(every(0.25, when=hangs), app.signature("work"), name=str(number))
    app.add_periodic_task(every(0.25, when=quick), app.signature("work"), name="quick")
    """
    project.write(source).beat()
    project.wait_for_notes("hangs", MOST_THREADS)
    notes = project.wait_for_notes("quick", len(project.notes("quick")) + 4)
    assert {note["app"] for note in notes} == {"proj"}
    assert len(project.notes("hangs")) == MOST_THREADS
