"""The products, which the other modules share."""

from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel, Field, TypeAdapter
from toolbus import ToolError, tool


class Product(BaseModel):
    sku: str
    name: str
    price: Decimal
    grams: int


class Line(BaseModel):
    sku: str
    quantity: int = Field(ge=1, le=1000)


PRODUCTS = TypeAdapter(list[Product]).validate_json(Path(__file__).with_name("products.json").read_bytes())


def product_for(sku: str) -> Product:
    for product in PRODUCTS:
        if product.sku == sku:
            return product
    raise ToolError(f"There is no product {sku}. Use find_products to look one up.")


@tool(side_effects="pure", examples=[{"parameters": {"text": "pot"}, "result": [{"sku": "POT-1"}]}])
def find_products(text: str = "", max_price: Decimal | None = None) -> list[Product]:
    """Finds products by their names.

    Args:
        text: A part of the name, in any case.
        max_price: The highest price to show.
    """
    named = [product for product in PRODUCTS if text.lower() in product.name.lower()]
    return [product for product in named if max_price is None or product.price <= max_price]
