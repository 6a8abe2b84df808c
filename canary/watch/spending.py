"""What a target has spent, kept so that moving the clock frees none of it."""

from datetime import UTC, date, datetime, timedelta

from pydantic import BaseModel, Field, NonNegativeInt

_MOST_CHARGES = 8  # bounds the size of the state
_MOST_DAYS = 4  # on which one charge counts, so that a clock that was far ahead is forgotten


def today() -> date:
    """Returns the date in UTC."""
    return datetime.now(UTC).date()


class Charge(BaseModel):
    """What was spent on one day."""

    days: list[date] = Field(min_length=1)  # that of the clock, and those that it then jumped to
    tokens: NonNegativeInt = 0
    passes: NonNegativeInt = 0


class DailySpending(BaseModel):
    """The charges of the last few days. Its fields are a stored format."""

    charges: list[Charge] = []  # the latest comes last

    @property
    def tokens_today(self) -> int:
        return sum(charge.tokens for charge in self._counting_on(today()))

    @property
    def passes_today(self) -> int:
        return sum(charge.passes for charge in self._counting_on(today()))

    def charge(self, tokens: int, passes: int = 0) -> None:
        """Adds tokens and passes to today's spending.

        An earlier charge that counts today only because the clock has jumped is given today's date
        too, so that it goes on counting.
        """
        day = today()
        for charge in self._counting_on(day):
            if day not in charge.days:
                charge.days.append(day)
        if not self.charges or self.charges[-1].days != [day]:
            self.charges = [*self.charges, Charge(days=[day])][-_MOST_CHARGES:]
        self.charges[-1].tokens += tokens
        self.charges[-1].passes += passes

    def _counting_on(self, day: date) -> list[Charge]:
        """Returns the charges that count against this day's budget.

        If the clock has jumped to this day, those of the day that it jumped from count too.
        """
        if not self.charges:
            return []
        last = self.charges[-1].days[0]
        has_jumped = not self._follows_naturally(day, last)
        return [
            charge
            for charge in self.charges
            if day in charge.days
            or (has_jumped and last in charge.days and len(charge.days) < _MOST_DAYS)
        ]

    def _follows_naturally(self, day: date, last: date) -> bool:
        """Returns whether time has simply passed since `last`, the day of the last charge.

        It has if no charge has the date `day`, and that is either the day after `last` or later
        than all the charges' dates, of which `last` is the latest. Anything else is taken for a
        jump of the clock.
        """
        known = {each for charge in self.charges for each in charge.days}
        is_the_next = day == last + timedelta(days=1)
        return day not in known and (is_the_next or (day > last and last == max(known)))
