"""The check of the objects that a server stores for its tenants, such as responses and files.

`kinds` has the calls that create and reach each kind of object, and reads their replies. `objects`
sends them: it creates an object, tries one way to reach it, and deletes it. `check` is the
experiment, in which the owner tries each way first, and a second key then tries those that worked.
"""
