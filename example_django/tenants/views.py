"""The page on which a customer picks the time of their report."""

from django.contrib.auth.decorators import login_required
from django.db import transaction
from django.forms import modelform_factory
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from anchorbeat import Recurrence
from anchorbeat.contrib.django import schedule
from tenants.entries import write_report
from tenants.models import Tenant

ReportTimeForm = modelform_factory(Tenant, fields=["report_time"])


@login_required
def home(request: HttpRequest) -> HttpResponse:
    tenant = Tenant.objects.filter(owner=request.user).first()
    return redirect("report-time", tenant.pk) if tenant else redirect("admin:index")


@login_required
def choose_report_time(request: HttpRequest, pk: int) -> HttpResponse:
    tenant = get_object_or_404(Tenant, pk=pk, owner=request.user)
    # Staff may have moved the report, so the page shows the entry, which is what will run.
    report = schedule.get(f"tenant:{pk}:report")
    initial = {"report_time": Recurrence(report.recurrence.rule)} if report else {}
    form = ReportTimeForm(request.POST or None, instance=tenant, initial=initial)
    if form.is_valid():
        with transaction.atomic():
            form.save()
            # If the customer has only undone a move by staff, the tenant's row has not changed.
            if form.has_changed():
                write_report(tenant)
        return redirect("report-time", pk)
    return render(request, "tenants/report.html", {"form": form, "report": report})
