from datetime import date
from decimal import Decimal

import httpx
import pytest
from shop.catalog import Line
from shop.orders import Speed, delivery_date, quote, refund
from shop.sales import sales_totals
from toolbus import File, ToolError
from toolbus.testing import FakeContext


def test_a_quote_adds_shipping_by_weight():
    assert quote([Line(sku="POT-1", quantity=3)], Speed.EXPRESS).total == Decimal("72.97")


def test_nothing_arrives_at_a_weekend():
    assert delivery_date(date(2026, 5, 8), Speed.EXPRESS) == date(2026, 5, 11)


def test_a_sheet_needs_its_columns():
    assert sales_totals(File(data="\ufeffSKU,Quantity\r\nTEA-1, 2\r\n,\r\n")).to_dict() == {"Green tea": 2}
    with pytest.raises(ToolError, match="must be a CSV file"):
        sales_totals(File(data="sku;quantity\nTEA-1;2"))


def test_a_refund_is_keyed_by_its_call(monkeypatch):
    def post(url, headers, json):
        return httpx.Response(200, json={"id": headers["Idempotency-Key"]}, request=httpx.Request("POST", url))

    monkeypatch.setenv("TOOLBUS_CREDENTIAL_PAYMENTS", "token")
    monkeypatch.setattr(httpx, "post", post)
    assert refund("A-1", Decimal(5), FakeContext(invocation_id="call-7")) == {"refund_id": "call-7"}
