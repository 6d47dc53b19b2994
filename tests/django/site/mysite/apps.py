from django.apps import AppConfig
from django.conf import settings


class SiteConfig(AppConfig):
    name = "mysite"

    def ready(self):
        if getattr(settings, "ADD_WHEN_READY", False):
            from anchorbeat.contrib.django import schedule

            schedule.add("when ready", "work", 60)
