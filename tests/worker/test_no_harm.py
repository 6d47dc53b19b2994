"""A worker treats its tasks as it would without anchorbeat. Each test runs both, and compares."""

from celery.states import READY_STATES
from redis import Redis

from tests.project import Project, wait_for
from tests.servers import Proxy
from tests.worker.rig import Sender

TASKS = """
from celery import signals
from celery.exceptions import Ignore, Reject
from anchorbeat import plugin

if os.getenv("PLAIN"):
    signals.worker_init.disconnect(plugin.guard_worker)
app.conf.anchorbeat_store_url = os.getenv("STORE")

def noting(name):
    def receiver(task_id=None, request=None, sender=None, **_):
        note("signal", name=name, id=task_id or (request or sender.request).id)
    getattr(signals, name).connect(receiver, weak=False)

for name in ("received", "prerun", "postrun", "success", "failure", "retry", "revoked"):
    noting(f"task_{name}")

@app.task(name="does", bind=True, max_retries=1, default_retry_delay=0)
def does(self, what):
    note("began", id=self.request.id, state=self.AsyncResult(self.request.id).state)
    while what == "waits" and not os.path.exists("go"):
        time.sleep(0.02)
    if what == "hangs":
        time.sleep(600)
    if what == "retries":
        self.retry(exc=KeyError("again"))
    if what == "dies":
        os.kill(os.getpid(), 9)
    if error := {"raises": ValueError("no"), "ignores": Ignore(), "rejects": Reject()}.get(what):
        raise error
    return what
"""
CASES = {
    "returns": ("does", "returns", {}),
    "raises": ("does", "raises", {}),
    "retries": ("does", "retries", {}),
    "ignores": ("does", "ignores", {}),
    "rejects": ("does", "rejects", {}),
    "expires": ("does", "returns", {"expires": 0.001}),
    "unknown": ("unknown", "returns", {}),
    "dies": ("does", "dies", {}),
    "soft limit": ("does", "hangs", {"soft_time_limit": 1}),
    "hard limit": ("does", "hangs", {"time_limit": 1}),
    "within its limit": ("does", "returns", {"time_limit": 30}),
}


def behaviour(folder, url, kinds, **variables):
    """Return what a worker prefetches, and what becomes of each kind of task on it."""
    folder.mkdir()
    project, broker = Project(folder), Redis.from_url(url)
    broker.flushdb()
    project.write(TASKS, broker=url, backend=url, task_track_started=True, worker_lost_wait=0.1)
    sender = Sender(project)

    def send(kind, name, task, what, options):
        if kind == "scheduled":
            return sender.send(name, task, what, **options)
        return sender.app.send_task(task, [what], **options).id

    try:
        waiting = [send(kinds[n % len(kinds)], f"w{n}", "does", "waits", {}) for n in range(12)]
        options = {"pool": "prefork", "concurrency": 2, **variables}
        worker = project.worker("--prefetch-multiplier=2", **options)
        project.wait_for_notes("began", 2)
        project.wait_for_notes("signal", 6, name="task_received")
        assert wait_for(lambda: sender.app.control.ping(limit=1))  # It has had time to take more.
        found = {"queued": broker.llen("celery"), "unacknowledged": broker.hlen("unacked")}
        (folder / "go").touch()
        ids = {(k, name): send(k, name, *case) for k in kinds for name, case in CASES.items()}
        final = [each for (_, name), each in ids.items() if name not in ("ignores", "rejects")]
        backend = sender.app.backend
        wait_for(lambda: {backend.get_state(each) for each in waiting + final} <= READY_STATES)
        worker.terminate()
        assert worker.wait(60) == 0
        for key, task_id in ids.items():
            meta = backend.get_task_meta(task_id)
            result = meta["result"] if meta["status"] == "SUCCESS" else type(meta["result"])
            # A process that is being killed for its time limit may or may not send its own.
            signals = [n["name"] for n in project.notes("signal", id=task_id)]
            signals = [s for s in signals if (key[1], s) != ("hard limit", "task_postrun")]
            states = [note["state"] for note in project.notes("began", id=task_id)]
            found[key] = meta["status"], result, sorted(signals), len(states), states[:1]
        found["left"] = broker.exists("celery", "unacked")
        return found, sender
    finally:
        project.close()


def test_tasks_behave_as_without_anchorbeat(tmp_path, redis_url):
    kinds = "scheduled", "ordinary"
    plain, sender = behaviour(tmp_path / "plain", redis_url, kinds, PLAIN="1")
    assert sender.states("returns") == []
    ours, sender = behaviour(tmp_path / "ours", redis_url, kinds)
    assert sender.states("returns") == ["succeeded"]
    assert ours == plain
    assert (ours["queued"], ours["scheduled", "hard limit"][0]) == (6, "FAILURE")


def test_ordinary_tasks_behave_so_while_the_store_hangs(tmp_path, redis_server, redis_url):
    plain, _ = behaviour(tmp_path / "plain", redis_url, ["ordinary"], PLAIN="1")
    with Proxy(redis_server) as store:
        store.black_hole()
        away = store.through(redis_url)
        assert behaviour(tmp_path / "ours", redis_url, ["ordinary"], STORE=away)[0] == plain
