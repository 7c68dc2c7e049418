"""The review app's routes. Each validates its request, calls the review, and returns JSON or a JPEG."""

import mimetypes
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from flask import Flask, Response, abort, request
from pydantic import Field, StrictBool
from werkzeug.exceptions import HTTPException

from pipeline_lib.annotations.question_list import ListedQuestion
from pipeline_lib.errors import InputError
from pipeline_lib.library.search import MAX_FULL_COUNT_SIZE
from pipeline_lib.photos import escape_control_characters
from pipeline_lib.photos.path_format import format_path
from pipeline_lib.review.review import Question, Review, ScoredImage
from pipeline_lib.review.server.security import (
    add_security_headers,
    reject_cross_origin_request,
    require_token,
)
from pipeline_lib.review.server.session import ReviewSession, get_image_id
from pipeline_lib.review.server.thumbnails import ThumbnailRenderer
from pipeline_lib.settings import Settings, validate_value

type Json = dict[str, Any]
TagName = Annotated[str, Field(min_length=1, max_length=200)]
PAGE_SIZE = 60  # images
PREFETCH_COUNT = 3  # images of the next listed questions


class AnswersRequest(Settings):
    tag: str
    answers: dict[str, StrictBool | Literal["skip"] | None]  # by image id
    is_audit: bool = False


class UndoRequest(Settings):
    change_id: str


class BrowseRequest(Settings):
    tag: str
    category: Literal["tagged", "untagged", "answered"]
    displayed_ids: frozenset[str] = frozenset()


class SearchRequest(Settings):
    text: str = ""
    like: str | None = None  # an image id
    limit: int = Field(PAGE_SIZE, ge=1)


class TagRequest(Settings):
    name: TagName


class RenameRequest(Settings):
    name: str
    new_name: TagName


class AuditRequest(Settings):
    tag: str
    restart: bool


def create_app(session: ReviewSession, token: str) -> Flask:
    """Create the app for `session`. Every request for data must carry `token`."""
    # Windows may map it to text/plain, which browsers do not run
    mimetypes.add_type("text/javascript", ".js")
    app = Flask(__name__)
    app.before_request(reject_cross_origin_request)
    app.before_request(partial(require_token, token))
    app.after_request(add_security_headers)
    app.register_error_handler(HTTPException, lambda error: ({"error": error.description}, error.code))
    app.register_error_handler(
        InputError, lambda error: ({"error": escape_control_characters(str(error))}, 400)
    )
    app.register_error_handler(OSError, lambda error: ({"error": f"That was not saved: {error}"}, 507))

    @app.get("/")
    def get_index_page() -> Response:
        return app.send_static_file("index.html")

    @app.get("/api/state")
    def get_state() -> Json:
        return session.get_state()

    @app.post("/api/save")
    def save_tagger() -> Json:
        directory = session.save_tagger()
        if directory is None:
            abort(409, "There are no answers to save yet.")
        return {"directory": format_path(directory)}

    _add_image_routes(app, session)
    _add_answer_routes(app, session)
    _add_listing_routes(app, session)
    _add_tag_routes(app, session)
    _add_audit_routes(app, session)
    return app


def _add_image_routes(app: Flask, session: ReviewSession) -> None:
    renderer = ThumbnailRenderer()

    @app.get("/images/<image_id>/<any(small, large, evidence):variant>")
    def get_image(image_id: str, variant: str) -> Response:
        path = session.get_image_path(image_id)
        session.review.check_unchanged(path)  # an answer applies to the image that was encoded
        if variant == "small":
            content = renderer.render_small(path)
        elif variant == "large":
            content = renderer.render_large(path)
        else:
            content = renderer.render_heat_map(path, session.review.evidence(path, request.args["tag"]))
        return Response(content, mimetype="image/jpeg")


def _add_answer_routes(app: Flask, session: ReviewSession) -> None:
    answer_lock = threading.Lock()

    @app.get("/api/question")
    def get_question() -> Json:
        review = session.review
        questions = review.questions(request.args.get("tag"))
        if not questions:
            return {"image": None}
        is_done = review.status()[review.classes.index(questions[0].name)].done
        return _serialize_question(review, questions) | {"done": is_done}

    @app.get("/api/listed-question")
    def get_listed_question() -> Json:
        """Return the list's first open question, or else the question at `position`, open or not."""
        review, questions = session.review, session.get_listed_questions()
        position = request.args.get("position", type=int)
        if position is None:
            positions = review.find_open_questions(questions)
        else:
            positions = list(range(max(0, position), len(questions)))
        if not positions:
            return {"image": None}
        next_questions = [questions[position] for position in positions[: 1 + PREFETCH_COUNT]]
        question = next_questions[0]
        return _serialize_question(review, next_questions) | {
            "position": positions[0],
            "remaining_count": len(positions),
            "label": question.label,
            "probability": question.probability,
            "answer": review.get_answer(question.photo, question.name),
        }

    @app.post("/api/answers")
    def save_answers() -> Json:
        body = validate_value(AnswersRequest, request.json, "request")
        values = {session.get_image_path(image_id): value for image_id, value in body.answers.items()}
        answers = {path: value for path, value in values.items() if not isinstance(value, str)}
        skipped = [path for path, value in values.items() if value == "skip"]
        with answer_lock:
            # An audit page sends "no" for each unmarked image, which must not replace another tab's answer.
            if body.is_audit and not values.keys() <= set(session.review.audit_pending(body.tag)):
                abort(409, "This audit changed in another tab, so nothing was saved. Check the page again.")
            return {"change_id": session.review.answer_all(body.tag, answers, skipped)}

    @app.post("/api/undo")
    def undo_change() -> Json:
        session.review.undo(validate_value(UndoRequest, request.json, "request").change_id)
        return {}


def _add_listing_routes(app: Flask, session: ReviewSession) -> None:
    @app.post("/api/browse")
    def browse_images() -> Json:
        """Return the category's next page, and current values for the images that are already displayed."""
        body = validate_value(BrowseRequest, request.json, "request")
        displayed_paths = set(map(session.get_image_path, body.displayed_ids))
        scored_images = session.review.browse(body.tag)
        tagged_paths = session.review.find_tagged_images(body.tag)
        categories: dict[str, list[ScoredImage]] = {"tagged": [], "untagged": [], "answered": []}
        for scored in scored_images:
            is_tagged = scored.photo in tagged_paths
            if scored.answer is not None:
                is_tagged = scored.answer
                categories["answered"].append(scored)
            categories["tagged" if is_tagged else "untagged"].append(scored)
        remaining = [scored for scored in categories[body.category] if scored.photo not in displayed_paths]
        return {
            "displayed": [
                _serialize_scored(scored) for scored in scored_images if scored.photo in displayed_paths
            ],
            "next_page": [_serialize_scored(scored) for scored in remaining[:PAGE_SIZE]],
            "remaining_count": len(remaining),
            "counts": {category: len(members) for category, members in categories.items()},
        }

    @app.post("/api/search")
    def search_images() -> Json:
        body = validate_value(SearchRequest, request.json, "request")
        query = session.get_image_path(body.like) if body.like else body.text
        paths, match_count = session.review.search(query, body.limit)
        return {
            "images": list(map(_serialize_image, paths)),
            "match_count": match_count,
            "is_lower_bound": not body.like and len(session.review.photos) > MAX_FULL_COUNT_SIZE,
        }


def _add_tag_routes(app: Flask, session: ReviewSession) -> None:
    @app.post("/api/tags/add")
    def add_tag() -> Json:
        return {"tag": session.add_class(validate_value(TagRequest, request.json, "request").name)}

    @app.post("/api/tags/rename")
    def rename_tag() -> Json:
        body = validate_value(RenameRequest, request.json, "request")
        return {"tag": session.rename_class(body.name, body.new_name)}

    @app.post("/api/tags/remove")
    def remove_tag() -> Json:
        session.remove_class(validate_value(TagRequest, request.json, "request").name)
        return {}


def _add_audit_routes(app: Flask, session: ReviewSession) -> None:
    def serialize_audit(name: str) -> Json:
        fields = None
        if report := session.review.audit_report(name):
            fields = {key: None if part is None else part._asdict() for key, part in report._asdict().items()}
        return {"pending": list(map(_serialize_image, session.review.audit_pending(name))), "report": fields}

    @app.get("/api/audit")
    def get_audit() -> Json:
        return serialize_audit(request.args["tag"])

    @app.post("/api/audit")
    def draw_audit_round() -> Json:
        body = validate_value(AuditRequest, request.json, "request")
        session.review.audit(body.tag, restart=body.restart)
        return serialize_audit(body.tag)


def _serialize_question(review: Review, questions: Sequence[Question | ListedQuestion]) -> Json:
    """Return the first of `questions`, with the images of the others."""
    index = review.classes.index(questions[0].name)
    return {
        "image": _serialize_image(questions[0].photo),
        "upcoming": [_serialize_image(question.photo) for question in questions[1:]],
        "tag": questions[0].name,
        "description": review.vocabulary.definitions[index].description,
        "alternative_count": len(review.vocabulary.get_exclusive_siblings(index)),
    }


def _serialize_image(path: Path) -> Json:
    return {"id": get_image_id(path), "name": path.name, "path": str(path)}


def _serialize_scored(scored: ScoredImage) -> Json:
    return _serialize_image(scored.photo) | {"probability": scored.probability, "answer": scored.answer}
