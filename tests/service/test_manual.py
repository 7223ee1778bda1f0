"""The handwritten manual pages cover every metric, error code and route."""

from prometheus_client.metrics import MetricWrapperBase

from service.api.errors import ErrorCode
from service.api.openapi import OPERATION_IDS
from tests.support.servers import ROOT
from workers import metrics


def assert_page_contains(page, expected_texts):
    content = (ROOT / "docs" / page).read_text()
    assert expected_texts
    assert [text for text in expected_texts if text not in content] == []


def test_every_metric_is_documented():
    collectors = [item for item in vars(metrics).values() if isinstance(item, MetricWrapperBase)]
    names = [f"`{collector.describe()[0].name}" for collector in collectors]
    assert_page_contains("operations/monitoring.md", names)


def test_every_error_code_is_documented_with_its_status():
    rows = [f"| {error_code.status} | `{error_code.code}` |" for error_code in ErrorCode]
    assert_page_contains("reference/error-codes.md", rows)


def test_every_route_is_documented():
    assert_page_contains("guides/http-api.md", [f"`{route}`" for route in OPERATION_IDS])
