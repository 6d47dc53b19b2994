from django.contrib import admin

from tenants.models import Tenant

admin.site.register(Tenant, list_display=["name", "report_time", "trial_ends", "active"])
