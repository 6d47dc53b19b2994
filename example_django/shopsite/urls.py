from django.contrib import admin
from django.contrib.auth.views import LoginView, LogoutView
from django.urls import path

from tenants.views import choose_report_time, home

urlpatterns = [
    path("", home, name="home"),
    path("login/", LoginView.as_view(), name="login"),
    path("logout/", LogoutView.as_view(), name="logout"),
    path("admin/", admin.site.urls),
    path("tenants/<int:pk>/", choose_report_time, name="report-time"),
]
