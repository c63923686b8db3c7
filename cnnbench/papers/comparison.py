"""One printed figure beside ours, and the rule that gives its status."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Status = Literal["exact", "close", "erratum", "not reproduced"]

EXPLAINED_WITHIN = 0.001  # a cause is believed only if counting that way comes this near to the printed value
CLOSE_WITHIN = 0.03


@dataclass(frozen=True)
class Cause:
    """Another way to count that may be the paper's, and what it gives."""

    value: float
    mistake: bool = False  # rather than a convention


@dataclass(frozen=True)
class Comparison:
    name: str
    printed: float
    ours: float
    digits: int = 0  # decimals, as printed
    reason: str | None = None  # shown unless the two agree
    cause: Cause | None = None
    from_the_paper: bool = False  # ours follows from the paper's own text, so a difference is a contradiction

    @property
    def status(self) -> Status:
        if round(self.ours, self.digits) == round(self.printed, self.digits):
            return "exact"
        if self.from_the_paper:
            return "erratum"
        if self.cause and self._near(self.cause.value, EXPLAINED_WITHIN):
            if self.cause.mistake:
                return "erratum"
            if self._near(self.ours, CLOSE_WITHIN):
                return "close"
        return "not reproduced"

    def _near(self, value: float, share: float) -> bool:
        return abs(value - self.printed) <= share * abs(self.printed)


@dataclass(frozen=True)
class Section:
    title: str
    subject: str  # heads the column of names
    rows: Sequence[Comparison]
    notes: Sequence[str] = ()
