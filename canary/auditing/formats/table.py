"""Any table with one row a request."""

from canary.auditing.formats.base import Format
from canary.auditing.record import Record
from canary.auditing.request import FIELDS, Logged


def _read(row: Record) -> Logged:
    """Returns the request of one row. In a table with no status, each counts as answered."""
    found = {field: row.get(*names) for field, names in FIELDS.items()}
    if not row.has(*FIELDS["status"]):
        del found["status"]
    return Logged(**found)


TABLE = Format("table", lambda row: True, _read)
