"""Reports on an uploaded sheet of sales."""

import io

import pandas as pd
from matplotlib.figure import Figure
from toolbus import File, Image, ToolError, tool

from .catalog import product_for

SHEET_FORM = "a CSV file in UTF-8, with commas, and with the columns `sku` and `quantity`"


def read_sales(sheet: File) -> pd.Series:
    """Returns how many of each product were sold, by the product's name."""
    try:
        table = pd.read_csv(sheet, dtype=str, keep_default_na=False)
    except (UnicodeDecodeError, pd.errors.ParserError, pd.errors.EmptyDataError):
        raise ToolError(f"The sheet cannot be read. It must be {SHEET_FORM}.") from None
    table = table.rename(columns=lambda name: name.strip().lower()).map(str.strip)
    if not {"sku", "quantity"} <= set(table.columns):
        raise ToolError(f"The sheet has the columns {list(table.columns)}. It must be {SHEET_FORM}.")
    table = table[table.ne("").any(axis="columns")]
    if table.empty or not table["quantity"].str.fullmatch(r"-?\d{1,9}").all():
        raise ToolError("The sheet must have at least one row, and each `quantity` must be a whole number.")
    names = table["sku"].map(lambda sku: product_for(sku).name)
    return table["quantity"].astype(int).groupby(names.rename("product")).sum()


@tool(side_effects="pure", examples=[{"parameters": {"sheet": "sales.csv"}, "result": {"Green tea": 15}}])
def sales_totals(sheet: File) -> pd.Series:
    """Adds up how many of each product were sold.

    Args:
        sheet: A CSV file with the columns `sku` and `quantity`.
    """
    return read_sales(sheet)


@tool(side_effects="pure", examples=[{"parameters": {"sheet": "sales.csv"}, "result": {"name": "sales.png"}}])
def sales_chart(sheet: File) -> Image:
    """Draws how many of each product were sold, as a bar chart.

    Args:
        sheet: A CSV file with the columns `sku` and `quantity`.
    """
    sold = read_sales(sheet)
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.barh(sold.index, sold)
    axes.set_xlabel("Units sold")
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return Image(data=png.getvalue(), name="sales.png")
