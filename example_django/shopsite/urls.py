from django.contrib import admin
from django.urls import path

from tenants.views import choose_report_time

urlpatterns = [
    path("admin/", admin.site.urls),
    path("tenants/<int:pk>/", choose_report_time, name="report-time"),
]
