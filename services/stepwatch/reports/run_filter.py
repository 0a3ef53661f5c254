"""Which runs a search, some tags and a host select, on the fleet's page and in `runs`."""

import re
from dataclasses import dataclass

from stepwatch.errors import BadInputError

_MOST_CONDITIONS = 40

# A quote counts only around a whole term or a tag's value, so that `owner=o'brien` needs none.
_TERM = re.compile(r"""([^\s="']+=)?(["'])(.*?)\2(?!\S)|\S+""")
_NAME = "job || '/' || run"
_TAGS = "[tag.key || '=' || tag.value FOR tag IN map_entries(tags)]"
# A worker that died there may since have been restarted elsewhere.
_ON_HOST = """(job, run) IN (
    SELECT (job, run) FROM internal.workers WHERE host = {0}
    UNION ALL SELECT (job, run) FROM internal.deaths WHERE host = {0})"""


@dataclass(frozen=True)
class RunFilter:
    """A run must pass every part."""

    search: str = ""
    """Words from a job, a run or a tag, in any case. KEY=VALUE matches a whole tag."""
    tags: tuple[str, ...] = ()
    """Each is KEY=VALUE, exactly."""
    without: tuple[str, ...] = ()
    """The keys of tags that the run lacks."""
    host: str = ""

    def to_sql(self) -> tuple[str, dict[str, str]]:
        """A condition on the rows of `runs`, and the parameters that hold all the user's text."""
        params: dict[str, str] = {}

        def bind(text: str) -> str:
            name = f"filter_{len(params)}"
            params[name] = text
            return f"${name}::VARCHAR"

        def is_tag(text: str) -> str:
            return f"list_contains([lower(pair) FOR pair IN {_TAGS}], lower({bind(text)}))"

        def match(term: re.Match[str]) -> str:
            text = (term[1] or "") + term[3] if term[2] else term[0]
            if "=" not in text:
                everything = f"concat_ws(' ', {_NAME}, array_to_string({_TAGS}, ' '))"
                return f"contains(lower({everything}), lower({bind(text)}))"
            # Sweeps name their runs so, and there too `lr=0.1` must not find `lr=0.15`.
            whole = rf"'(^|[^\pL\pN])' || regexp_escape({bind(text)}) || '($|[^\pL\pN.])'"
            as_tag = " OR ".join(map(is_tag, {text, term[0]}))
            return f"({as_tag} OR regexp_matches({_NAME}, {whole}, 'i'))"

        terms = list(_TERM.finditer(self.search))
        if len(terms) + len(self.tags) + len(self.without) > _MOST_CONDITIONS:
            raise BadInputError(f"a search takes at most {_MOST_CONDITIONS} words and tags")
        for tag in self.tags:
            if "=" not in tag:
                raise BadInputError(f"the tag {tag!r} has no value: write KEY=VALUE")
        conditions = [f"list_contains({_TAGS}, {bind(tag)})" for tag in self.tags]
        conditions += [f"NOT map_contains(tags, {bind(key)})" for key in self.without]
        if self.host:
            conditions.append(_ON_HOST.format(bind(self.host)))
        if terms:
            found = " AND ".join(map(match, terms))
            # A tag that was pasted as it is may have spaces.
            if len(terms) > 1 and "=" in self.search:
                found += f" OR {is_tag(self.search.strip())}"
            conditions.append(f"({found})")
        return " AND ".join(conditions) or "true", params
