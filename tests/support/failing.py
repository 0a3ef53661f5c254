"""Work for a supervised child, in a module that it can import quickly."""


def fail_when_ready(error, stop, on_ready):
    on_ready()
    raise error
