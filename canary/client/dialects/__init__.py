"""One file a dialect: it maps calls to the bodies of one API, and its replies back.

`base` says what a dialect gives, and `fields` has the optional body fields that several share.
`encoding` joins a dialect, a call and the user's options into a body. Replies are all translated
to the form of `chat`, so that the rest of the client reads only that one.
"""
