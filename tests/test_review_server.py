"""The review app's access control and API, and the command that runs it."""

import csv
import io
import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import Request, url2pathname, urlopen

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from review_helpers import create_images
from typer.testing import CliRunner

from pipeline_lib.annotations.paths import ReviewPaths
from pipeline_lib.cli.main import app
from pipeline_lib.review.audit import Audit
from pipeline_lib.review.server.app import create_app
from pipeline_lib.review.server.session import ReviewSession, get_image_id
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.labels import NEGATIVE, POSITIVE, UNKNOWN

TOKEN = "0123abcd"
AUTHORIZED = {"token": TOKEN}
MAIN_SCRIPT = "from pipeline_lib.cli.main import main; main()"
# Stops inside the save until a line arrives on standard input, so that a test can send signals during it.
PAUSED_SAVE_SCRIPT = f"""
from pipeline_lib.tagger.tagger import Tagger
save = Tagger.save
def save_after_input(*args, **kwargs):
    print("saving", flush=True)
    input()
    return save(*args, **kwargs)
Tagger.save = save_after_input
{MAIN_SCRIPT}
"""


@pytest.fixture
def images(tmp_path):
    return create_images(tmp_path / "images", 9)


@pytest.fixture
def session(tiny_tagger, images, tmp_path):
    session = ReviewSession(
        Tagger.load(tiny_tagger), list(map(str, images)), ReviewPaths.from_tagger(tmp_path / "pets.txt")
    )
    session.start()
    return session


@pytest.fixture
def client(session):
    return create_app(session, TOKEN).test_client()


def get_process_options(directory, **variables):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | variables
    return {"cwd": directory, "text": True, "env": environment}


@contextmanager
def run_review_command(directory, script, *arguments, **variables):
    """Yield the process and the URL that it prints."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", script, "review", *arguments]
    with subprocess.Popen(command, **pipes, **get_process_options(directory, **variables)) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def read_until(stream, text):
    assert any(text in line for line in stream)


@pytest.mark.parametrize("query", [{}, {"token": ""}, {"token": TOKEN[:-1]}, {"token": "é"}])
def test_every_data_route_requires_the_token(client, session, images, query):
    image_id = get_image_id(images[0])
    body = {"tag": "cat", "answers": {image_id: True}}
    rules = [
        rule for rule in client.application.url_map.iter_rules() if rule.rule.startswith(("/api", "/images"))
    ]
    assert (
        len(rules) == len(list(client.application.url_map.iter_rules())) - 2
    )  # the page and its static files
    for rule in rules:
        path = rule.build({"image_id": image_id, "variant": "small"}, append_unknown=False)[1]
        method = "POST" if "POST" in rule.methods else "GET"
        response = client.open(path, method=method, query_string=query, json=body)
        assert response.status_code == 403 and "token" in response.json["error"]
    assert not session.paths.table.exists()


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test"},
        {"Host": "localhost.example.test:80"},
        {"Origin": "http://example.test"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
    ],
)
def test_cross_origin_requests_are_rejected(client, images, headers):
    image_id = get_image_id(images[0])
    options = {"query_string": AUTHORIZED, "headers": headers}
    for path in ("/", "/api/state", f"/images/{image_id}/small", "/static/app.js"):
        assert client.get(path, **options).status_code == 403
    body = {"tag": "cat", "answers": {image_id: True}}
    assert client.post("/api/answers", json=body, **options).status_code == 403


def test_invalid_requests_change_nothing(client, session, images, tiny_tagger):
    image_id, unknown_id = get_image_id(images[0]), get_image_id(tiny_tagger / "tagger.json")
    body = {"tag": "cat", "answers": {image_id: True}}
    response = client.post(
        "/api/answers", query_string=AUTHORIZED, data=json.dumps(body), content_type="text/plain"
    )
    assert response.status_code == 415
    assert client.get(f"/images/{unknown_id}/large", query_string=AUTHORIZED).status_code == 400
    assert client.get("/static/../app.py", query_string=AUTHORIZED).status_code == 404
    for invalid_body in ({"tag": "cow", "answers": {}}, {"tag": "cat", "answers": {image_id: 1}}, []):
        assert client.post("/api/answers", query_string=AUTHORIZED, json=invalid_body).status_code == 400
    # The image is in no audit's sample.
    assert (
        client.post("/api/answers", query_string=AUTHORIZED, json=body | {"is_audit": True}).status_code
        == 409
    )
    assert not session.paths.table.exists()
    assert client.post("/api/answers", query_string=AUTHORIZED, json=body).status_code == 200


def test_thumbnails_are_stored_neither_by_the_server_nor_by_the_browser(client, images):
    cache_directory = Path(os.environ["WORDSIGHT_CACHE"])
    for variant in ("small", "large"):
        response = client.get(f"/images/{get_image_id(images[0])}/{variant}", query_string=AUTHORIZED)
        assert Image.open(io.BytesIO(response.data)).format == "JPEG"
        assert response.headers["Cache-Control"] == "no-store" and "Set-Cookie" not in response.headers
        assert not any(
            response.data[-100:] in path.read_bytes() for path in cache_directory.rglob("*.sqlite")
        )


def test_cache_command_lists_and_prunes_the_thumbnails_of_earlier_releases(tmp_path):
    path = tmp_path / "thumbnails-917261a9cf83-400.v2.sqlite"
    path.write_bytes(bytes(1000))
    assert "thumbnails" in CliRunner().invoke(app, ["cache", str(tmp_path)]).output.replace(str(tmp_path), "")
    CliRunner().invoke(app, ["cache", str(tmp_path), "--prune"])
    assert not path.exists()


def test_search_counts_matches_beyond_the_limit(client, images):
    def count_matches(limit):
        body = {"like": get_image_id(images[0]), "limit": limit}
        return client.post("/api/search", query_string=AUTHORIZED, json=body).json["match_count"]

    assert count_matches(1) == count_matches(len(images)) > 1


def test_a_file_that_was_replaced_during_the_review_is_not_displayed(client, images):
    url = f"/images/{get_image_id(images[0])}/small"
    images[0].chmod(0o600)
    assert client.get(url, query_string=AUTHORIZED).status_code == 200
    images[1].replace(images[0])
    assert client.get(url, query_string=AUTHORIZED).status_code == 400


def test_audit_precision_includes_confirmed_images():
    labels = np.array([POSITIVE] * 15 + [NEGATIVE])
    audit = Audit(np.array([15]), np.array([0.9]), confirmed_rows=np.arange(15))
    audit.draw_round()
    assert audit.compute_report(labels).precision == (15 / 16,) * 3
    labels[:2] = NEGATIVE, UNKNOWN  # one confirmation is corrected during the audit, and one is cleared
    assert audit.compute_report(labels).precision[1:] == (13 / 16, 14 / 16)


def test_command_opens_the_browser_without_the_token_in_its_arguments(tiny_tagger, images, tmp_path, browser):
    shutil.copytree(tiny_tagger, tmp_path / "pets")
    script_path, arguments_path = tmp_path / "browser.sh", tmp_path / "arguments.txt"
    script_path.write_text('#!/bin/sh\necho "$@" > arguments.tmp && mv arguments.tmp arguments.txt\n')
    script_path.chmod(0o755)
    with run_review_command(tmp_path, MAIN_SCRIPT, "pets", "images", BROWSER=str(script_path)) as (
        process,
        url,
    ):
        token = re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=([0-9a-f]{48})", url)[1]
        wait_until(arguments_path.exists)
        redirect_url = arguments_path.read_text().strip()
        redirect_path = Path(url2pathname(urlparse(redirect_url).path))
        assert token not in redirect_url
        assert stat.S_IMODE(redirect_path.parent.stat().st_mode) == 0o700

        page = browser.new_page()
        page.goto(redirect_url)
        expect(page.locator("main h1")).to_contain_text("Does this image show", timeout=120_000)
        assert page.url == url and page.context.cookies() == []
        page.close()

        process.terminate()
        assert process.wait(timeout=120) == 0
    assert not redirect_path.parent.exists() and not (tmp_path / "pets-taught").exists()


def test_command_saves_despite_repeated_interrupts_and_tag_applies_the_answers(tiny_tagger, images, tmp_path):
    original = shutil.copytree(tiny_tagger, tmp_path / "pets")
    contents_before = {path: path.read_bytes() for path in original.rglob("*.*")}
    probabilities = Tagger.load(original).probabilities(images)[:, 0]
    most_probable, least_probable = images[probabilities.argmax()], images[probabilities.argmin()]
    with run_review_command(tmp_path, PAUSED_SAVE_SCRIPT, "pets", "images", "--no-browser") as (process, url):
        wait_until(lambda: json.load(urlopen(url.replace("/?", "/api/state?")))["phase"] == "ready")
        answers = {get_image_id(most_probable): False, get_image_id(least_probable): True}
        body = json.dumps({"tag": "cat", "answers": answers}).encode()
        urlopen(
            Request(url.replace("/?", "/api/answers?"), body, {"Content-Type": "application/json"})
        ).close()
        process.send_signal(signal.SIGINT)
        read_until(process.stdout, "saving")
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            process.send_signal(signal_number)
            read_until(process.stderr, "Still saving")
        assert "wordsight tag pets-taught" in process.communicate("\n", timeout=120)[0]
        assert process.returncode == 0
    assert {path: path.read_bytes() for path in original.rglob("*.*")} == contents_before

    copies = [shutil.copy(path, tmp_path) for path in (most_probable, least_probable)]
    command = [
        sys.executable,
        "-c",
        MAIN_SCRIPT,
        "tag",
        "pets-taught",
        *copies,
        "--xmp",
        "--scores",
        "scores.csv",
    ]
    subprocess.run(command, check=True, capture_output=True, **get_process_options(tmp_path))
    rows = csv.DictReader((tmp_path / "scores.csv").read_text().splitlines())
    assert [float(row["cat"]) for row in rows] == [0, 1]
    tagged_stems = [path.name.split(".")[0] for path in tmp_path.glob("*.xmp") if ">cat<" in path.read_text()]
    assert tagged_stems == [least_probable.stem]
