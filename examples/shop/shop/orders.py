"""Prices, delivery dates and refunds."""

import os
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated

import httpx
from pydantic import BaseModel, Field
from toolbus import Context, ToolError, tool

from .catalog import Line, product_for

# Put the address of your payment service here.
PAYMENTS_URL = "https://payments.example"


class Speed(Enum):
    STANDARD = "standard"
    EXPRESS = "express"


class Quote(BaseModel):
    goods: Decimal
    shipping: Decimal
    total: Decimal


@tool(
    side_effects="pure",
    examples=[
        {"parameters": {"lines": [{"sku": "POT-1", "quantity": 3}]}, "result": {"goods": "59.97"}},
        {"parameters": {"lines": [{"sku": "CUP-1", "quantity": 1}]}, "error": "E3108"},
    ],
)
def quote(lines: Annotated[list[Line], Field(min_length=1)], speed: Speed = Speed.STANDARD) -> Quote:
    """Prices an order, with its shipping."""
    goods = sum((product_for(line.sku).price * line.quantity for line in lines), Decimal(0))
    grams = sum(product_for(line.sku).grams * line.quantity for line in lines)
    shipping = Decimal("9.00" if speed is Speed.EXPRESS else "4.00") + grams // 1000
    return Quote(goods=goods, shipping=shipping, total=goods + shipping)


@tool(side_effects="pure", examples=[{"parameters": {"ordered": "2026-05-08"}, "result": "2026-05-13"}])
def delivery_date(ordered: date, speed: Speed = Speed.STANDARD) -> date:
    """Says when an order will arrive. Nothing moves at weekends."""
    day = ordered
    for _ in range(1 if speed is Speed.EXPRESS else 3):
        day += timedelta(days={4: 3, 5: 2}.get(day.weekday(), 1))
    return day


@tool(permissions={"credentials": ["payments"], "network": [{"host": httpx.URL(PAYMENTS_URL).host}]})
def refund(order: str, amount: Annotated[Decimal, Field(gt=0, decimal_places=2)], context: Context) -> dict[str, str]:
    """Pays back all or part of an order."""
    # This is only a placeholder. toolbus puts the real token in its place once the request has left the sandbox.
    token = os.environ["TOOLBUS_CREDENTIAL_PAYMENTS"]
    response = httpx.post(
        f"{PAYMENTS_URL}/refunds",
        headers={"Authorization": f"Bearer {token}", "Idempotency-Key": context.invocation_id},
        json={"order": order, "amount": str(amount)},
    )
    if response.status_code == httpx.codes.NOT_FOUND:
        raise ToolError(f"There is no order {order}.")
    return {"refund_id": response.raise_for_status().json()["id"]}
