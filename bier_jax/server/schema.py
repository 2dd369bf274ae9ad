"""The options and answers of the HTTP interface, from which its OpenAPI description is made."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

MOST_MATCHES = 1000


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _also_as_flags_are_spelt(cls, given: dict[str, Any]) -> dict[str, Any]:
        hyphens_last = sorted(given, key=lambda name: "-" in name)  # They replace a default.
        return {name.replace("-", "_"): given[name] for name in hyphens_last}


class _MatchOptions(Options):
    k: int = Field(5, ge=1, le=MOST_MATCHES, description="How many matches.")


class SearchOptions(_MatchOptions):
    where: list[str] = Field([], description="COLUMN=VALUE: only images that have this value.")
    per_label: int | None = Field(None, ge=1, description="At most this many of each label.")
    rerank: bool = Field(False, description="Expand the query with its nearest neighbours.")


class IdentifyOptions(_MatchOptions):
    false_accept: float = Field(
        0.01, gt=0, lt=1, description="The share of unknown things that may get a label."
    )


class Match(BaseModel):
    """A gallery image, with its manifest's other columns."""

    model_config = ConfigDict(extra="allow")

    path: str = Field(description="It opens from the server's working folder.")
    score: float = Field(description="Cosine similarity.")
    label: str | None
    id: int
    box: list[float] | None = Field(None, description="Left, top, right and bottom, if it has one.")


class Matches(BaseModel):
    query: str | None = Field(description="The uploaded file's name, if it has one.")
    matches: list[Match]


class Verdict(Matches):
    label: str | None = Field(description="Null for an unknown.")
    confidence: float = Field(description="The share of unknown photos that score lower.")


class Embedding(BaseModel):
    """An image's vector. Sent as JSON, it stands for the image."""

    query: str | None = None
    embedding: list[FiniteFloat]
    model_id: str | None = None


class Health(BaseModel):
    status: Literal["ok", "stale"]
    detail: str | None = Field(description="If stale: why the gallery's file cannot be read.")
    images: int
    labels: int
    lowest_false_accept: float | None = Field(description="Null if it cannot identify.")
    model_id: str
    width: int


class Column(BaseModel):
    name: str
    count: int = Field(description="How many different values it has.")
    values: list[str] = Field(description="The first thousand of them.")


class Problem(BaseModel):
    detail: str = Field(description="The cause and the mend.")


_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"image": _FILE}, "required": ["image"]}
QUERY_BODY = {
    "requestBody": {
        "required": True,
        "content": {
            "application/octet-stream": {"schema": _FILE},
            "multipart/form-data": {"schema": _FORM},
            "application/json": {"schema": {"$ref": "#/components/schemas/Embedding"}},
        },
    }
}
