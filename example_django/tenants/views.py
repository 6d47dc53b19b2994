"""The page on which a customer picks the time of their report."""

from django.contrib.auth.decorators import login_required
from django.db import transaction
from django.forms import modelform_factory
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from anchorbeat.contrib.django import schedule
from tenants.models import Tenant

ReportTimeForm = modelform_factory(Tenant, fields=["report_time"])


@login_required
def choose_report_time(request: HttpRequest, pk: int) -> HttpResponse:
    tenant = get_object_or_404(Tenant, pk=pk, owner=request.user)
    form = ReportTimeForm(request.POST or None, instance=tenant)
    if form.is_valid():
        with transaction.atomic():
            form.save()
        return redirect("report-time", pk)
    report = schedule.get(f"tenant:{pk}:report")
    return render(request, "tenants/report.html", {"form": form, "report": report})
