import re
import shutil
import subprocess

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from modeld.monitor.metrics import Metrics
from tests.support.data import ROOT
from tests.support.status import HEALTHY, HOSTILE, MODEL, TIMING, TROUBLED, message

ALERTS = ROOT / "config" / "alerts.yml"


def registry_of(fields):
    metrics = Metrics(lambda: fields and message("modeldStatus", fields))
    metrics.observe(message("modeldTiming", TIMING))
    (registry := CollectorRegistry()).register(metrics)
    return registry


def test_the_two_messages_become_metrics():
    value = registry_of(HEALTHY).get_sample_value
    assert (value("modeld_up"), value("modeld_healthy"), value("modeld_history_ratio")) == (1, 1, 0.25)
    assert [value("modeld_state", {"state": state}) for state in ("serving", "starting")] == [1, 0]
    assert value("modeld_frames_dropped_total", {"cause": "camera"}) == 3
    assert value("modeld_frames_late_total", {"cause": "swap"}) == 1
    assert [value("modeld_latency_seconds_bucket", {"le": limit}) for limit in ("0.001", "0.0025")] == [0, 1]
    assert value("modeld_stage_seconds_sum", {"stage": "inference"}) == pytest.approx(0.0002)


def test_each_kind_of_problem_is_counted_even_at_zero():
    value = registry_of(HEALTHY | TROUBLED).get_sample_value
    assert [value("modeld_problems", {"kind": kind}) for kind in ("fallback", "helper", "download")] == [1, 0, 0]
    assert value("modeld_picture_warning", {"camera": "wide", "kind": "black"}) == 1


def test_a_silent_loop_is_down_and_has_no_stale_figures():
    value = registry_of(None).get_sample_value
    assert (value("modeld_up"), value("modeld_healthy"), value("modeld_frames_published_total")) == (0, 0, None)


def test_a_models_name_stays_a_label():
    text = generate_latest(registry_of(HEALTHY | {"models": [MODEL | {"name": HOSTILE}]})).decode()
    families = {family.name: family for family in text_string_to_metric_families(text)}
    assert families["modeld_model_info"].samples[0].labels["name"] == HOSTILE


@pytest.mark.parametrize("file", [ALERTS, ROOT / "docs" / "monitoring.md"], ids=lambda file: file.name)
def test_only_real_metrics_are_named(file):
    real = {
        name for family in registry_of(HEALTHY).collect() for name in (family.name, *(s.name for s in family.samples))
    }
    named = set(re.findall(r"\bmodeld_(?!msgs)\w+", file.read_text()))
    assert named and named <= real


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool, from Prometheus, is not installed")
def test_prometheus_accepts_the_rules_and_the_metrics():
    subprocess.run(["promtool", "check", "rules", ALERTS], check=True)
    text = generate_latest(registry_of(HEALTHY))
    subprocess.run(["promtool", "check", "metrics"], input=text, check=True)
