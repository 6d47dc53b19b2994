"""A beat that is killed between taking a celery-once lock and publishing."""

SOURCE = """
import signal
from celery.signals import before_task_publish
from celery_once import QueueOnce

app.conf.ONCE = {
    "backend": "celery_once.backends.Redis", "settings": {"url": app.conf.result_backend}
}

@every("1 day", immediately=True)
@app.task(name="once", base=QueueOnce)
def once():
    note("ran")

if os.getenv("DIES"):
    @before_task_publish.connect
    def die(**_):
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_next_leader_sends_the_run(project, redis_url):
    project.write(SOURCE, broker=redis_url, backend=redis_url)
    assert project.beat(DIES="1").wait(60) == -9
    project.beat()
    project.worker()
    project.wait_for_notes("ran")
    assert len(project.notes("ran")) == 1
