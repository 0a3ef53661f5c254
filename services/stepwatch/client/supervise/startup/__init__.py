"""What runs first in each Python process of a command.

There it is imported as `_stepwatch_startup`, since importing `stepwatch` takes a tenth of a second
and needs protobuf. So its modules import only each other, relatively, and the standard library.
"""
