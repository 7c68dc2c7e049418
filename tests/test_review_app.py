"""Every screen of the review app, in a real browser."""

from contextlib import ExitStack
from urllib.parse import urlparse

import pytest
from PIL import Image
from playwright.sync_api import Route, expect
from review_helpers import create_images, is_cat, read_cells, replace_classes

from pipeline_lib.annotations.paths import ReviewPaths
from pipeline_lib.errors import InputError
from pipeline_lib.exporters.question_list import ListedIssue, open_issue_writer
from pipeline_lib.review.server.runner import run_server
from pipeline_lib.review.server.session import ReviewSession, get_image_id
from pipeline_lib.tagger.tagger import Tagger

expect.set_options(timeout=30_000)  # for a loaded machine
MARKUP = '<b onclick="x()">dog</b> & #1?'


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    paths = create_images(directory, 40)
    Image.new("RGB", (40, 30), "red").save(directory / "<i>'\".heic")
    (directory / "corrupt.jpg").write_text("not an image")
    return [*paths, directory / "<i>'\".heic"]


@pytest.fixture
def create_session(tiny_tagger, images, tmp_path):
    def create(directory=images[0].parent):
        tagger = replace_classes(Tagger.load(tiny_tagger), "cat", MARKUP, "red car")
        return ReviewSession(tagger, [str(directory)], ReviewPaths.from_tagger(tmp_path / "pets.txt"))

    return create


@pytest.fixture
def session(create_session):
    session = create_session()
    session.start()
    return session


@pytest.fixture
def context(browser):
    """Its pages must raise no error, contact no other host and parse no name as markup."""
    context, problems = browser.new_context(), []
    context.on("weberror", lambda error: problems.append(error.error))
    context.on("console", lambda message: "Failed to load" in message.text or problems.append(message.text))
    context.on(
        "request", lambda request: urlparse(request.url).hostname == "127.0.0.1" or problems.append(request)
    )
    yield context
    assert not problems and all(page.locator("b, i").count() == 0 for page in context.pages)
    context.close()


@pytest.fixture
def open_page(context):
    """Open a new tab on a session, whose server starts at the first call."""
    urls = {}
    with ExitStack() as stack:

        def open_tab(session, route=""):
            if session not in urls:
                urls[session] = stack.enter_context(run_server(session))
            page = context.new_page()
            page.goto(f"{urls[session]}#{route}")
            return page

        yield open_tab


@pytest.fixture
def route_handlers(context):
    """Playwright handlers by URL path. Interception starts before any page loads, so it misses no request."""
    handlers = {}

    def dispatch(route):
        handlers.get(urlparse(route.request.url).path, Route.continue_)(route)

    context.route("**/*", dispatch)
    yield handlers
    context.unroute_all(behavior="ignoreErrors")


def wait_until_idle(page):
    expect(page.locator("body[aria-busy]")).to_have_count(0)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        wait_until_idle(page)


def get_button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def click_button(page, name):
    get_button(page, name).click()
    wait_until_idle(page)


def get_question(page):
    return page.locator("main figcaption").text_content(), page.locator("main mark").text_content()


def get_card(page, path):
    return page.locator(".card", has=page.get_by_alt_text(path.name))


def list_tagged_images(session):
    return [scored.photo for scored in session.review.browse("cat") if scored.probability >= 0.5]


def start_audit(page):
    click_button(page, "Start the audit")
    expect(page.locator(".submit button")).to_be_enabled()


def test_progress_then_questions_by_keyboard_in_two_tabs(create_session, open_page):
    session = create_session()
    session.update_progress(12, 42)
    page = open_page(session)
    expect(page.locator("main")).to_contain_text("12 of 42")
    session.start()
    table, first_question = session.paths.table, get_question(page)
    expect(page.locator("#footer")).to_contain_text("1 file skipped")
    press_keys(page, "y")
    second_question = get_question(page)
    press_keys(page, "n", "s", "e")
    assert read_cells(table) == {first_question: 1, second_question: 0}
    assert (
        page.locator("img.evidence").evaluate("image => image.decode().then(() => image.naturalWidth)") == 40
    )

    other_page = open_page(session, "teach")
    other_page.locator("#tags a", has_text=MARKUP).click()
    expect(other_page.locator("main mark")).to_have_text(MARKUP)
    third_question = get_question(other_page)
    press_keys(other_page, "y")
    press_keys(page, "u", "u")  # the skip and the no, and not the other tab's yes
    assert get_question(page) == second_question and read_cells(table) == {
        first_question: 1,
        third_question: 1,
    }
    expect(page.locator("#undo-description")).to_have_text("Yes to “{1}” for {0}".format(*first_question))

    click_button(page, "Save tagger")
    expect(page.locator("#save")).to_have_text("Tagger saved")
    assert Tagger.load(session.paths.output_directory).probe


def test_question_list_in_two_tabs_and_after_renaming_its_images(tiny_tagger, open_page, tmp_path):
    paths, list_path = create_images(tmp_path / "images", 5), tmp_path / "issues.csv"
    with open_issue_writer(str(list_path)) as write_row:
        write_row(ListedIssue(paths[3], "label", "cat", 1, 0.03))
        write_row(ListedIssue(paths[4], "duplicate", duplicate_of=paths[0]))
        write_row(ListedIssue(paths[1], "label", MARKUP, 0, 0.9))
        write_row(ListedIssue(paths[2], "uncertain", "cat", probability=0.5))

    def start_session():
        tagger = replace_classes(Tagger.load(tiny_tagger), "cat", MARKUP, "red car")
        review_paths = ReviewPaths.from_tagger(tmp_path / "pets.txt")
        session = ReviewSession(tagger, [], review_paths, question_list=list_path)
        session.start()
        return session

    session = start_session()
    page = open_page(session)
    assert get_question(page) == ("03.png", "cat")
    expect(page.locator(".question-details")).to_have_text("Label: yes · Model: 3% · 3 left")
    press_keys(page, "y", "u", "n")
    other_page = open_page(session)
    assert get_question(page) == get_question(other_page) == ("01.png", MARKUP)
    press_keys(other_page, "n")  # confirms the label
    press_keys(page, "s")
    expect(page.locator(".question-details")).to_have_text("Model: 50% · 1 left")
    assert read_cells(session.paths.table) == {("03.png", "cat"): 0, ("01.png", MARKUP): 0}

    paths[2].rename(paths[2].with_name("renamed.png"))
    paths[3].rename(paths[2])  # another image is now at the listed path
    page = open_page(start_session())
    assert get_question(page) == ("renamed.png", "cat")
    press_keys(page, "y")
    click_button(page, "Go through the list again")
    expect(page.locator(".question-details")).to_contain_text("Saved answer: no · 3 left")
    press_keys(page, "y", "s", "s")
    expect(page.locator("main h1")).to_have_text("The list is finished")
    expected_cells = {("02.png", "cat"): 1, ("01.png", MARKUP): 0, ("renamed.png", "cat"): 1}
    assert read_cells(session.paths.table) == expected_cells


def test_undo_fails_visibly_after_an_agreeing_answer_in_another_tab(session, open_page):
    page, other_page = open_page(session, "teach?tag=cat"), open_page(session, "teach?tag=cat")
    question = get_question(page)
    assert get_question(other_page) == question
    press_keys(page, "y")
    press_keys(other_page, "y")
    press_keys(page, "u")
    expect(page.locator("#toast.error")).to_contain_text("superseded")
    press_keys(other_page, "u")
    expect(other_page.locator("#toast.error")).to_contain_text("changed nothing")
    assert read_cells(session.paths.table) == {question: 1}


def test_undo_applies_only_to_its_screen_and_updates_cards_and_counts(session, open_page):
    tagged = list_tagged_images(session)
    page, other_page = open_page(session, "browse?tag=cat"), open_page(session, "browse?tag=cat")
    get_button(get_card(page, tagged[0]), "No").click()
    expect(get_card(other_page, tagged[0])).to_have_attribute("data-answer", "false")
    expect(other_page.locator(".segments a").last).to_have_text("Answered1")

    for route in ("audit?tag=red car", "audit?tag=cat", "browse?tag=red car"):
        page.evaluate("route => location.hash = route", route)
        expect(page.locator("#undo")).to_be_disabled()
        press_keys(page, "u")
    assert read_cells(session.paths.table) == {(tagged[0].name, "cat"): 0}

    page.evaluate("location.hash = 'browse?tag=cat&category=answered'")
    expect(page.locator(".card")).to_have_count(1)
    click_button(page, "Undo")
    assert read_cells(session.paths.table) == {}
    for tab in (page, other_page):
        expect(get_card(tab, tagged[0])).to_have_attribute("data-answer", "null")
        expect(tab.locator(".segments a").first).to_have_text(f"Tagged{len(tagged)}")
        expect(tab.locator(".answer-counts")).to_have_count(0)


def test_tab_from_an_earlier_run_changes_nothing_and_explains_why(create_session, session, context):
    page = context.new_page()
    with run_server(session) as url:
        page.goto(url)
        question = get_question(page)
        press_keys(page, "y")
    expect(page.locator("#banner")).to_contain_text("not responding")

    new_session = create_session()
    new_session.start()
    with run_server(new_session, urlparse(url).port):
        expect(page.locator("#banner")).to_contain_text("Open the URL that wordsight review printed")
        press_keys(page, "u")
        expect(page.locator("#toast.error")).to_contain_text("Not undone")
        press_keys(page, "n")
        page.reload()
        expect(page.locator("main")).to_contain_text("Open the URL that wordsight review printed")
    assert read_cells(session.paths.table) == {question: 1}


def double_click_slowly(page, locator):
    """The second click comes after the first one's request has finished."""
    locator.hover()
    for click_count in (1, 2):
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        wait_until_idle(page)


def test_double_click_acts_once_in_teach_and_browse(session, open_page):
    page = open_page(session, "teach?tag=red car")
    first_question = get_question(page)
    double_click_slowly(page, get_button(page, "Yes"))
    assert read_cells(session.paths.table) == {first_question: 1}
    press_keys(page, "n")
    double_click_slowly(page, get_button(page, "Undo"))
    assert read_cells(session.paths.table) == {first_question: 1}

    image = list_tagged_images(session)[0]
    page.evaluate("location.hash = 'browse?tag=cat'")
    double_click_slowly(page, get_button(get_card(page, image), "No"))
    get_button(get_card(page, image), "No").click()
    wait_until_idle(page)
    assert read_cells(session.paths.table) == {first_question: 1, (image.name, "cat"): 0}
    double_click_slowly(page, get_card(page, image).locator(".frame"))
    expect(page.locator("#viewer")).to_be_visible()
    press_keys(page, "Escape")
    get_button(get_card(page, image), "Clear the answer").click()
    wait_until_idle(page)
    assert read_cells(session.paths.table) == {first_question: 1}


def test_audit_keeps_marks_and_saves_only_images_that_were_displayed(session, open_page):
    page = open_page(session, "audit?tag=cat")
    page.clock.install()
    start_audit(page)
    sample = session.review.audit_pending("cat")
    double_click_slowly(page, get_card(page, sample[0]).locator(".frame"))
    page.get_by_role("link", name="Browse").click()
    page.get_by_role("link", name="Audit").click()
    page.reload()
    expect(get_card(page, sample[0])).to_be_checked()

    expect(get_button(page, "Next")).to_be_enabled()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)  # no time passes between the repeats
    double_click_slowly(page, get_button(page, "Next"))
    get_button(page, "Finish").click(force=True)
    press_keys(page, "Enter")
    assert read_cells(session.paths.table) == {(path.name, "cat"): path == sample[0] for path in sample[:12]}

    press_keys(page, "u")
    expect(get_card(page, sample[0])).to_be_checked()
    assert read_cells(session.paths.table) == {}


def test_audit_page_does_not_overwrite_a_newer_answer_or_deny_an_unloaded_image(
    session, open_page, route_handlers
):
    sample = session.review.audit("cat")

    def answer_before_request(route):
        session.review.answer(sample[0], "cat", True)
        del route_handlers["/api/answers"]
        route.continue_()

    route_handlers["/api/answers"] = answer_before_request
    route_handlers[f"/images/{get_image_id(sample[1])}/small"] = Route.abort
    page = open_page(session, "audit?tag=cat")
    click_button(page, "Next")
    expect(page.locator("#toast.error")).to_contain_text("changed in another tab")
    assert read_cells(session.paths.table) == {(sample[0].name, "cat"): 1}
    click_button(page, "Next")
    assert read_cells(session.paths.table) == {
        (path.name, "cat"): path == sample[0] for path in (sample[0], *sample[2:13])
    }


def test_audit_headline_describes_all_tagged_images(session, open_page):
    review = session.review
    review.answer_all(
        "cat", dict.fromkeys(review.photos[:15], True) | dict.fromkeys(review.photos[16:], False)
    )
    review.audit("cat")
    tagged_count = 15 + review.audit_report("cat").tagged.photos
    page = open_page(session, "audit?tag=cat")
    click_button(page, "Finish")
    precision = page.locator(".figure").first
    expect(precision).to_contain_text(f"{15 / tagged_count:.0%}of the {tagged_count} images with this tag")
    click_button(page, "Start a new audit")
    expect(precision).to_contain_text("100%of the 15 images with this tag")


def test_audit_and_undo_in_a_narrow_window(session, open_page):
    page = open_page(session, "audit?tag=cat")
    page.set_viewport_size({"width": 360, "height": 640})
    start_audit(page)
    sample = session.review.audit_pending("cat")
    for page_images in (sample[:12], sample[12:]):
        for path in filter(is_cat, page_images):
            get_card(page, path).locator(".frame").dispatch_event("click")
        press_count = 0
        while page_images[0] in session.review.audit_pending("cat"):
            expect(page.locator(".submit button")).to_be_enabled()
            press_keys(page, "Enter")
            press_count += 1
        assert press_count > 1  # all but the last only scroll to images that have not been visible
    assert read_cells(session.paths.table) == {(path.name, "cat"): is_cat(path) for path in sample}
    expected_precision = session.review.audit_report("cat").precision.value
    expect(page.locator(".figure strong").first).to_have_text(f"{expected_precision + 1e-9:.0%}")
    for screen in ("Audit", "Teach", "Browse", "Search"):
        page.get_by_role("link", name=screen, exact=True).click()
        expect(page.locator(f".{screen.lower()} h1").first).to_be_visible()
        assert page.evaluate(
            "[document.body, document.querySelector('main')].every(e => e.scrollWidth <= 360)"
        )
        if screen != "Search":
            expect(page.locator("#undo")).to_be_in_viewport(ratio=1)


def test_done_message_agrees_with_the_sidebar(session, open_page, route_handlers):
    review = session.review
    review.answer_all("cat", {path: is_cat(path) for path in review.photos})
    page = open_page(session, "search")

    def report_class_as_done(route):
        route.fulfill(json=route.fetch().json() | {"done": True})

    route_handlers["/api/question"] = report_class_as_done
    page.get_by_role("link", name="Teach").click()
    expect(page.locator("#overall")).to_have_text("1 of 3 tags done")
    expect(page.locator("main h1")).to_contain_text("Does this image show")

    page.locator("#tags a", has_text="cat").click()
    expect(page.locator("main h1")).to_have_text("No questions left about “cat”")
    review.answer_all("cat", dict.fromkeys(review.photos))
    expect(page.locator("#overall")).to_have_text("0 of 3 tags done")
    expect(page.locator("main h1")).to_contain_text("Does this image show")


def test_browse_search_and_the_life_cycle_of_a_new_tag(create_session, session, open_page):
    tagged = list_tagged_images(session)
    page = open_page(session, "browse?tag=cat")
    expect(page.locator(".card")).to_have_count(len(tagged))
    press_keys(page, "ArrowRight", "n", "z", "y")
    assert read_cells(session.paths.table) == {(tagged[0].name, "cat"): 0, (tagged[1].name, "cat"): 1}
    expect(get_button(page, "Rename tag")).to_be_hidden()
    page.get_by_role("link", name="Answered").click()
    expect(page.locator(".card")).to_have_count(2)
    page.locator(".frame").first.click()
    page.get_by_role("link", name="Similar images").click()
    expect(page.locator(".card")).to_have_count(len(session.review.photos))

    press_keys(page, "/")
    expect(page.locator("main")).to_contain_text("Find anything")
    page.get_by_role("searchbox", name="Search").fill("<i>blue</i> sky")
    press_keys(page, "Enter")
    page.get_by_role("button", name="Make").dblclick(timeout=120_000)
    expect(page.locator("main mark")).to_have_text("<i>blue</i> sky", timeout=120_000)
    image_name, _ = get_question(page)
    press_keys(page, "y")

    click_button(page, "Rename tag")
    page.get_by_label("New name").fill("cat")
    press_keys(page, "Enter")
    expect(page.locator("#tag-dialog .error")).to_contain_text("cat")
    page.get_by_label("New name").fill("sky")
    press_keys(page, "Enter")
    expect(page.locator("main mark")).to_have_text("sky")
    assert read_cells(session.paths.table)[image_name, "sky"] == 1
    assert Tagger.load(session.save_tagger()).classes[3:] == ["sky"]

    new_session = create_session()
    new_session.start()
    page, other_page = open_page(new_session, "browse?tag=sky"), open_page(new_session, "browse?tag=sky")
    expect(other_page.locator("main h1").first).to_have_text("sky")
    click_button(page, "Remove tag")
    click_button(page, "Remove")
    for tab in (page, other_page):
        expect(tab.locator("main h1").first).to_have_text("cat")
    assert Tagger.load(new_session.save_tagger()).classes[3:] == new_session.paths.read_added_classes() == []


def test_search_counts_matches_beyond_the_first_page(create_session, open_page, tmp_path, monkeypatch):
    paths = create_images(tmp_path / "many", 70)
    session = create_session(tmp_path / "many")
    session.start()
    monkeypatch.setattr(session.review, "search", lambda query, top: (paths[:top], 65))
    page = open_page(session, "search?text=red")
    expect(page.locator("main h1")).to_have_text("65 images found, showing the best 60")
    expect(page.locator(".card")).to_have_count(60)
    click_button(page, "Show more")
    expect(page.locator(".grid").first.locator(".card")).to_have_count(65)
    expect(page.locator(".card")).to_have_count(70)
    expect(get_button(page, "Show more")).to_be_hidden()

    monkeypatch.setattr("pipeline_lib.review.server.app.MAX_FULL_COUNT_SIZE", 69)
    page.reload()
    expect(page.locator("main h1")).to_have_text("At least 65 images found, showing the best 60")


def test_keys_work_after_a_failed_request(session, open_page, route_handlers):
    page = open_page(session)
    first_question = get_question(page)
    route_handlers["/api/answers"] = Route.abort
    press_keys(page, "y")
    expect(page.locator("#toast.error")).to_contain_text("not responding")
    assert get_question(page) == first_question and not session.paths.table.exists()

    route_handlers["/api/question"] = route_handlers.pop("/api/answers")
    press_keys(page, "y")
    expect(page.locator("main")).to_contain_text("could not be loaded")
    route_handlers.clear()
    press_keys(page, "Enter")
    second_question = get_question(page)
    press_keys(page, "n")
    assert read_cells(session.paths.table) == {first_question: 1, second_question: 0}


def test_startup_error_is_displayed(create_session, open_page):
    session = create_session()
    session.paths.table.write_text("path,cat\n00.png,perhaps\n")
    page = open_page(session)
    with pytest.raises(InputError):
        session.start()
    expect(page.locator("main")).to_contain_text("'perhaps' under 'cat'")
