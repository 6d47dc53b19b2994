import json
import os
import time

from celery import Celery

app = Celery("mysite")
app.config_from_object("django.conf:settings", namespace="CELERY")


@app.task(name="work")
def work(label=None):
    with open(os.path.join(os.environ["SITE_FOLDER"], "notes.jsonl"), "a") as notes:
        notes.write(json.dumps({"what": "work", "label": label, "at": time.time()}) + "\n")


@app.task(name="fail")
def fail():
    raise ValueError("<b>no</b>")
