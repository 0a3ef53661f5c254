"""Tracebacks and source files, with each stack and each text named by its content."""

import re
from collections.abc import Mapping
from functools import lru_cache

from stepwatch.wire.ids import derived_id
from stepwatch.wire.v1.debug_pb2 import Debug, Stack
from stepwatch.wire.v1.tfdbg_pb2 import CallTraceback, CodeDef, DebuggedSourceFiles

# Other installed packages count as the user's: their model may well be one.
_NOT_THE_USERS = re.compile(
    r"""/tensorflow(_core)?/(python|_api|compiler|contrib)/
      | /keras/src/
      | /(site|dist)-packages/(tensorflow(_estimator|_probability|_addons)?|tf_keras|keras)/
      | /lib/python[\d.]+/(?!(site|dist)-packages/)
      | /__autograph_generated_file
      | ^<frozen | ^$""",
    re.VERBOSE,
)


@lru_cache(maxsize=4096)
def is_users(path: str) -> bool:
    return _NOT_THE_USERS.search(path.replace("\\", "/")) is None


def read_traceback(call: CallTraceback, keep_text: bool) -> Debug:
    debug = Debug()
    ids: dict[tuple[object, ...], int] = {}

    def add_stack(code: CodeDef, texts: Mapping[int, str]) -> int:
        frames = tuple(
            (
                _text(texts, trace.file_id),
                trace.lineno,
                _text(texts, trace.function_id),
                _text(texts, trace.line_id) if keep_text else "",
            )
            for trace in code.traces
        )
        if frames not in ids:
            stack = Stack()
            for file, line, function, text in frames:
                stack.frames.add(
                    file=file, line=line, function=function, code=text, is_user=is_users(file)
                )
            stack.id = ids[frames] = derived_id(stack.SerializeToString())
            debug.stacks.append(stack)
        return ids[frames]

    debug.calls.add(
        kind="eager" if call.call_type == CallTraceback.EAGER_EXECUTION else "graph",
        call_key=call.call_key,
        graph_version=call.graph_version,
        stack_id=add_stack(call.origin_stack, dict(call.origin_id_to_string)),
    )
    texts = dict(call.graph_traceback.id_to_string)
    for op in call.graph_traceback.log_entries:
        debug.op_sources.add(node=op.name, stack_id=add_stack(op.code_def, texts))
    return debug


def _text(texts: Mapping[int, str], number: int) -> str:
    text = texts.get(number, "")
    # The profiler's tables spell "no text" this way.
    return "" if (number, text) == (0, "none") else text


def read_source_files(files: DebuggedSourceFiles, keep_text: bool) -> Debug:
    debug = Debug()
    for file in files.source_files:
        row = debug.source_files.add(
            host=file.host,
            file=file.file_path,
            modified_at_micros=file.last_modified // 1000,
            size_bytes=file.bytes,
        )
        if keep_text:
            row.text_id = derived_id("\n".join(file.lines))
            row.lines.extend(file.lines)
    return debug
