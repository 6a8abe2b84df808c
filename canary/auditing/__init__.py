"""`canary audit`: from request logs, which responses were affected and whose data was exposed.

`run` takes an audit through four stages, in a scratch `database`:

1. `fault` works out the faulty lengths and replicas, from a run, the `options` or a `node_log`.
2. `loading` makes one row for each `request`. There are three readers, which must agree. `reading`
   takes any of the `formats`, a record at a time, from `files`, and `values` parses its fields.
   `bulk` and `parquet` have DuckDB read a plain table, with the SQL of `tables`.
3. `lists` grades the affected requests, and finds the exposed ones. `quotes` adds proof from the
   text. `warehouse` prints the same query for another database.
4. `summary` weighs the lists and the `doubts` into a verdict. `results` and `report` write it out.

The code that runs for each record is kept flat, since a log has millions and a call costs time.
"""
