"""What a target has spent, kept so that moving the clock frees none of it."""

from datetime import UTC, date, datetime, timedelta

from pydantic import BaseModel, Field, NonNegativeInt

_MOST_CHARGES = 8
_MOST_DAYS = 4  # on which one charge counts, so that a clock that was far ahead is forgotten


def today() -> date:
    return datetime.now(UTC).date()


class Charge(BaseModel):
    days: list[date] = Field(min_length=1)  # that of the clock, and those that it then jumped to
    tokens: NonNegativeInt = 0
    passes: NonNegativeInt = 0


class DailySpending(BaseModel):
    charges: list[Charge] = []  # the latest comes last

    @property
    def tokens_today(self) -> int:
        return sum(charge.tokens for charge in self._counting_on(today()))

    @property
    def passes_today(self) -> int:
        return sum(charge.passes for charge in self._counting_on(today()))

    def charge(self, tokens: int, passes: int = 0) -> None:
        day = today()
        for carried in self._counting_on(day):
            carried.days += [day] * (day not in carried.days)
        if not self.charges or self.charges[-1].days != [day]:
            self.charges = [*self.charges, Charge(days=[day])][-_MOST_CHARGES:]
        self.charges[-1].tokens += tokens
        self.charges[-1].passes += passes

    def _counting_on(self, day: date) -> list[Charge]:
        """Unless time has simply passed, the day of the last charge has not ended."""
        if not self.charges:
            return []
        last, known = self.charges[-1].days[0], {d for each in self.charges for d in each.days}
        is_the_next = day == last + timedelta(days=1)
        has_passed = day not in known and (is_the_next or day > last == max(known))
        return [
            charge
            for charge in self.charges
            if day in charge.days
            or (not has_passed and last in charge.days and len(charge.days) < _MOST_DAYS)
        ]
