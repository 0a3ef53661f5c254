"""The form that adds a silence and says what it will do, and the button that ends one."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import APIRouter, Query, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, ValidationError

from stepwatch.alerts.silence_scopes import Coverage, KnownNames
from stepwatch.alerts.silences import WITH_SCOPE, Scope, Silence, exact_name, parse_length
from stepwatch.errors import BadInputError
from stepwatch.web.dashboard.forms import Form
from stepwatch.web.dashboard.pages import Pages, link
from stepwatch.web.lists import Lists


class Fields(BaseModel):
    """The form as it was typed. A link gives the same fields in its query."""

    job: str = ""
    run: str = ""
    worker: str = ""
    rule: str = ""
    length: str = "2h"
    reason: str = ""
    back: str = ""
    """The query of the Alerts page to return to."""
    new_rule: str = ""
    """Equals `rule` if the user insists on a rule that has had no alert yet."""


@dataclass(frozen=True)
class Preview:
    silence: Silence
    coverage: Coverage
    unmatched: str | None
    unknown_rule: str | None
    replaced: dict[str, Any] | None


def add_routes(router: APIRouter, pages: Pages) -> None:
    def catch_up() -> None:
        """Another shard may have a change to the same silence that this one has not heard of."""
        if pages.fleet:
            pages.fleet.sync()

    def show_form(fields: Fields, lists: Lists, *, is_refused: bool) -> Response:
        known = lists.known_names()
        try:
            preview, problem = _preview(pages, known, _make_silence(fields, known)), None
        except BadInputError as error:
            preview, problem = None, str(error)
        return pages.render(
            "silence.html",
            400 if is_refused else 200,
            fields=fields,
            preview=preview,
            problem=problem,
            is_refused=is_refused,
            rules=known.rules,
            missing=lists.missing,
            exact_name=exact_name,
            back_link=_link_back(fields.back),
        )

    @router.get("/silence")
    def propose_silence(fields: Annotated[Fields, Query()]) -> Response:
        return show_form(fields, pages.lists(), is_refused=False)

    @router.post("/silence")
    def add_silence(form: Form) -> Response:
        catch_up()
        fields, lists = Fields.model_validate(form), pages.lists()
        known = lists.known_names()
        try:
            silence = _make_silence(fields, known)
        except BadInputError:
            return show_form(fields, lists, is_refused=True)
        if known.explain_unknown_rule(silence.scope) and fields.new_rule != fields.rule:
            return show_form(fields, lists, is_refused=True)
        pages.save_silence(silence)
        return RedirectResponse(_link_back(fields.back), 303)

    @router.post("/end-silence")
    def end_silence(form: Form) -> Response:
        catch_up()
        rows = pages.rows("FROM silences WHERE id = $id", id=form.get("id", ""))
        if not rows:
            raise BadInputError("there is no such silence")
        ends_at = min(rows[0]["ends_at"], datetime.now(UTC))
        pages.save_silence(Silence.model_validate(rows[0] | {"ends_at": ends_at}))
        return RedirectResponse(_link_back(form.get("back", "")), 303)


def _link_back(query: str) -> str:
    return link("alerts", **dict(parse_qsl(query)))


def _make_silence(fields: Fields, known: KnownNames) -> Silence:
    """A known name means only itself, any other text is a glob, and an empty field means all."""
    typed = Scope(fields.job, fields.run, fields.rule, fields.worker)
    scope = known.tidy(typed, prefer_names=True)
    if not scope.job:
        raise BadInputError("A silence needs a job. For all jobs, enter *.")
    try:
        length = parse_length(fields.length)
    except BadInputError as error:
        raise BadInputError(f"Say how long the silence lasts: {error}.") from error
    now = datetime.now(UTC)
    patterns = {name: pattern or "*" for name, pattern in scope._asdict().items()}
    try:
        return Silence(
            **patterns, created_at=now, ends_at=now + length, reason=fields.reason.strip() or None
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInputError(f"The {first['loc'][0]} was refused. {first['msg']}.") from error


def _preview(pages: Pages, known: KnownNames, silence: Silence) -> Preview:
    scope = silence.scope
    same = pages.rows(WITH_SCOPE, **scope._asdict(), now=silence.created_at)
    return Preview(
        silence,
        known.count_covered(scope),
        known.explain_unmatched(scope),
        known.explain_unknown_rule(scope),
        same[0] if same else None,
    )
