"""Functions that run both as toolbus tools and as FastMCP tools. Most return what they were given, with its type."""

import dataclasses
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NewType, NotRequired, TypedDict
from uuid import UUID

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    RootModel,
    computed_field,
    field_serializer,
    model_validator,
)
from toolbus import tool

CASES = []
ID = "12345678-1234-5678-1234-567812345678"

# The ways in which the two differ on purpose.
HELD_TO_SCHEMA = "toolbus refuses a value that the published schema does not allow"
REPAIRED = "toolbus repairs the value, and says so in the response"


class Differs(NamedTuple):
    reason: str
    parameters: dict


def given(*cases):
    """Each case is the value of `x`, or a Differs. For a function without `x` it is all the parameters."""

    def register(function):
        for case in cases:
            reason, value = case if isinstance(case, Differs) else (None, case)
            parameters = {"x": value} if function.__code__.co_varnames[:1] == ("x",) else value
            CASES.append((function, parameters, reason))
        return tool(function, side_effects="pure")

    return register


class Unit(Enum):
    HOURS = "hours"
    DAYS = "days"


class Level(IntEnum):
    LOW = 1
    HIGH = 2


class Address(BaseModel):
    city: str = Field(min_length=2)
    floor: int = 0


class Customer(BaseModel):
    name: str
    since: date
    address: Address | None = None


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    user_id: int = Field(alias="userId")


class Span(BaseModel):
    start: date
    end: date

    @model_validator(mode="after")
    def is_in_order(self):
        if self.end < self.start:
            raise ValueError("the end is before the start")
        return self


class Node(BaseModel):
    value: int
    children: list["Node"] = []


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: list[str]


class Page[Item](BaseModel):
    items: list[Item]


@dataclasses.dataclass
class Line:
    price: Decimal
    quantity: Annotated[int, Field(gt=0)] = 1
    tags: list[str] = dataclasses.field(default_factory=list)


class Filter(TypedDict):
    after: date
    limit: NotRequired[Annotated[int, Field(le=10)]]


class Point(NamedTuple):
    across: float
    up: float = 0


class Receipt(BaseModel):
    total: Decimal = Field(serialization_alias="Total")
    paid: datetime
    took: timedelta

    @computed_field
    @property
    def is_free(self) -> bool:
        return self.total == 0

    @field_serializer("paid", when_used="json")
    def as_day(self, paid: datetime) -> str:
        return paid.strftime("%d.%m.%Y")


class Aliased(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True)
    user_id: int = Field(alias="userId")


class WithPassword(Address):
    password: str


UserId = NewType("UserId", int)
type Days = list[date]


@given(1, -5, 2.0, 2.5, "7", "seven", None, [1], 10**30, Differs(HELD_TO_SCHEMA, True))
def integer(x: int):
    return repr(x)


@given(1, 0.1, 1e-7, "2.5", "x", None, Differs(HELD_TO_SCHEMA, "inf"))
def number(x: float):
    return repr(x)


@given("", "é😀\n", "007", 7, None, {"a": 1})
def text(x: str):
    return repr(x)


@given(True, "false", 2, None, Differs(HELD_TO_SCHEMA, "yes"), Differs(HELD_TO_SCHEMA, 1))
def boolean(x: bool):
    return repr(x)


@given(1, "1", None, [1.5, {"a": True}])
def untyped(x):
    return repr(x)


@given({"a": [1, None]}, [1], "text")
def any_mapping(x: dict[str, Any]):
    return repr(x)


@given("hours", "days", "HOURS", "weeks", 1)
def enum(x: Unit):
    return repr(x)


@given(1, 2, 3, "2", "HIGH")
def int_enum(x: Level):
    return repr(x)


@given({}, {"unit": "days"}, {"units": "days"}, Differs(REPAIRED, {"unit": None}))
def enum_default(unit: Unit = Unit.HOURS):
    return repr(unit)


@given("a", 1, None, "b", 2)
def literal(x: Literal["a", 1] | None):
    return repr(x)


@given(None, 3, "3", "x")
def optional(x: int | None):
    return repr(x)


@given(1, "1", 1.5, None)
def int_or_text(x: int | str):
    return repr(x)


@given("2026-05-01", "soon", 1.5)
def date_or_text(x: date | str):
    return repr(x)


@given("2026-05-01", ["2026-05-01"], ["soon"], {})
def one_or_many(x: date | list[date]):
    return repr(x)


@given(
    "2026-05-01", "2026-02-30", "01/05/2026", "2026-05-01T00:00:00", "2026-05-01T09:00:00", Differs(HELD_TO_SCHEMA, 0)
)
def day(x: date):
    return repr(x)


@given("2026-05-01T09:30:00Z", "2026-05-01T09:30:00+02:00", "2026-05-01 09:30", "2026-05-01", "noon")
def moment(x: datetime):
    return repr(x)


@given("09:30", "09:30:15.5", "25:00")
def clock(x: time):
    return repr(x)


@given("PT90M", "P3D", "01:30:00", "long", Differs(HELD_TO_SCHEMA, 90))
def duration(x: timedelta):
    return repr(x)


@given("19.99", 19.99, 3, "1.000000000000000001", "1e3", "much", "NaN", None)
def decimal(x: Decimal):
    return repr(x)


@given("1.25", "1.255", "-1", "1234.5", 0)
def money(x: Annotated[Decimal, Field(gt=0, max_digits=5, decimal_places=2)]):
    return repr(x)


@given(ID, ID.replace("-", ""), ID.upper(), "1234", 1)
def uuid(x: UUID):
    return repr(x)


@given("a/b.txt", 1)
def path(x: Path):
    return repr(x)


@given("https://a.example/x", "https://A.example", "ftp://a.example", "a.example")
def url(x: HttpUrl):
    return repr(x)


@given("192.0.2.1", "192.0.2", "::1")
def address(x: IPv4Address):
    return repr(x)


@given("héllo", 1)
def raw_bytes(x: bytes):
    return repr(x)


@given([], [1, "2"], [1, "x"], 1, Differs(REPAIRED, "[1, 2]"))
def integers(x: list[int]):
    return repr(x)


@given([1, 2], [], ["x"], Differs(HELD_TO_SCHEMA, [1, 1]))
def integer_set(x: set[int]):
    return repr(x)


@given([1, "2026-05-01"], [1], [1, "2026-05-01", 2], ["a", "b"])
def pair(x: tuple[int, date]):
    return repr(x)


@given([], ["days", "hours"], ["weeks"])
def enum_tuple(x: tuple[Unit, ...]):
    return repr(x)


@given([ID], [1], ID)
def sequence(x: Sequence[UUID]):
    return repr(x)


@given({"1": "2.5"}, {"one": "2.5"}, {"1": "x"})
def integer_keys(x: dict[int, Decimal]):
    return repr(x)


@given({"days": [{"a": "2026-05-01"}]}, {"weeks": []}, {"days": [{"a": "x"}]})
def nested(x: dict[Unit, list[dict[str, date]]]):
    return repr(x)


@given(
    {"name": "A", "since": "2026-05-01"},
    {"name": "A", "since": "2026-05-01", "address": {"city": "Oslo", "floor": "3"}, "unknown": 1},
    {"name": "A", "since": "2026-05-01", "address": {"city": "O"}},
    {"name": "A"},
    [],
)
def model(x: Customer):
    return repr(x)


@given({"userId": 1}, {"user_id": 1}, {"userId": 1, "more": 2})
def closed_model(x: Closed):
    return repr(x)


@given({"start": "2026-05-01", "end": "2026-05-02"}, {"start": "2026-05-02", "end": "2026-05-01"})
def checked_model(x: Span):
    return repr(x)


@given({"value": 1, "children": [{"value": 2, "children": [{"value": 3}]}]}, {"value": 1, "children": [{}]})
def recursive_model(x: Node) -> Node:
    return x


@given({"kind": "cat", "lives": 9}, {"kind": "dog", "tricks": []}, {"kind": "dog", "lives": 9}, {"kind": "fox"})
def tagged_union(x: Annotated[Cat | Dog, Field(discriminator="kind")]):
    return repr(x)


@given({"items": ["2026-05-01"]}, {"items": ["x"]})
def generic_model(x: Page[date]):
    return repr(x)


@given(["days"], ["x"])
def root_model(x: RootModel[list[Unit]]):
    return repr(x)


@given([{"price": "19.99", "quantity": 3}, {"price": 1}], [{"price": 1, "quantity": 0}], [{}])
def dataclass_list(x: list[Line]):
    return repr(x)


@given({"after": "2026-05-01"}, {"after": "2026-05-01", "limit": 11}, {"limit": 1})
def typed_dict(x: Filter):
    return repr(x)


@given([1, 2], [1], [], [1, 2, 3])
def named_tuple(x: Point):
    return repr(x)


@given(1, "x")
def new_type(x: UserId):
    return repr(x)


@given(["2026-05-01"], ["x"])
def alias(x: Days):
    return repr(x)


@given({}, {"count": 10}, {"count": 11}, {"count": 0})
def field_as_default(count: int = Field(3, ge=1, le=10)):
    return repr(count)


@given({}, {"name": "a"}, {"name": ""})
def required_field(name: str = Field(min_length=1, description="Required, though it looks like a default.")):
    return repr(name)


@given({}, {"tags": ["a"]})
def default_factory(tags: list[str] = Field(default_factory=list)):  # noqa: B008
    return repr(tags)


@given({"from": "2026-05-01"}, {"start": "2026-05-01"})
def field_alias(start: Annotated[date, Field(alias="from")]):
    return repr(start)


@given("AB-12", "ab-12", "AB-123")
def pattern(x: Annotated[str, Field(pattern=r"^[A-Z]{2}-\d\d$")]):
    return repr(x)


@given([1], [0], [], [1, 2, 3])
def bounds_inside_and_out(x: Annotated[list[Annotated[int, Field(gt=0)]], Field(min_length=1, max_length=2)]):
    return repr(x)


@given(None, 0.5, 0.75, 2)
def bounds_in_a_union(x: Annotated[float, Field(lt=1, multiple_of=0.5)] | None):
    return repr(x)


@given({"ab": 1}, {"abc": 1}, {"ab": -1})
def bounds_in_a_mapping(x: dict[Annotated[str, Field(max_length=2)], Annotated[int, Field(ge=0)]]):
    return repr(x)


@given(" Oslo ", 1)
def validator(x: Annotated[str, "A city.", AfterValidator(str.strip)]):
    return repr(x)


@given(1, 1.5, Differs(REPAIRED, "1"))
def strict_integer(x: Annotated[int, Field(strict=True)]):
    return repr(x)


@given("x", "2026-05-01")
def strict_date(x: Annotated[date, Field(strict=True)]):
    return repr(x)


@given({"schema": "a", "model_config": 1, "context": "c"}, {"schema": "a"})
def awkward_names(schema: str, *, model_config: int, context=""):
    return repr((schema, model_config, context))


@given({"when": "2026-05-01"}, {"when": "x"})
async def asynchronous(when: "date") -> "date":
    return when + timedelta(days=1)


@given({"total": "19.90"})
def model_result(total: Decimal) -> Receipt:
    return Receipt(total=total, paid=datetime(2026, 5, 1, tzinfo=UTC), took=timedelta(minutes=90))


@given({})
def aliased_result() -> list[Aliased]:
    return [Aliased(userId=1)]


@given({})
def result_of_a_subclass() -> Address:
    return WithPassword(city="Oslo", password="left out")


@given({})
def dataclass_result() -> dict[UUID, Line]:
    return {UUID(ID): Line(Decimal("1.50"))}


@given({})
def scalar_results() -> tuple[Unit, Level, datetime, time, timedelta, Path, set[int], Point]:
    moment = datetime(2026, 5, 1, 9, 30, tzinfo=UTC)
    return Unit.DAYS, Level.HIGH, moment, moment.time(), timedelta(days=3), Path("a/b"), {1}, Point(1.5)


@given(3, -3, "x")
def bounded_result(x) -> Annotated[int, Field(ge=0)]:
    return x


@given(2)
def generator(x: int) -> Iterator[date]:
    for number in range(x):
        yield date(2026, 5, 1 + number)


@given("1", "inf", Differs("toolbus gives null for NaN, which pandas uses for a missing value", "nan"))
def float_result(x: str) -> dict[str, float | None]:
    return {"value": float(x)}
