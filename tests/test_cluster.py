"""Tagging and encoding on a real two-node Ray cluster and with an S3 server, all on loopback."""

import io
import json
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from conftest import require_package
from moto.server import ThreadedMotoServer
from PIL import Image
from polars.testing import assert_frame_equal
from typer.testing import CliRunner

from pipeline_lib.cli.main import app
from pipeline_lib.errors import InputError
from pipeline_lib.library import cluster, collection_adaptation, file_tagger, image_sample, slices
from pipeline_lib.store import s3
from pipeline_lib.store.records import write_frame
from pipeline_lib.tagger.tagger import Tagger
from stages import encode_images, encode_texts

needs_ray = pytest.mark.usefixtures("ray_installed")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")

IMAGE_COUNT = 24
# With only the first variable, a head node still sends one report that says reporting is disabled.
DISABLE_USAGE_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "nowhere"}
BOOTSTRAP_CONFIG_NAME = "ray_bootstrap_config.yaml"


@pytest.fixture(scope="session")
def ray_installed():
    require_package("ray")


@pytest.fixture(scope="module")
def environment():
    with pytest.MonkeyPatch.context() as patch:
        yield patch


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    for seed in range(IMAGE_COUNT):
        pixels = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
        Image.fromarray(pixels).resize((64, 48)).save(directory / f"{seed:02}.png")
    return sorted(directory.iterdir())


@pytest.fixture(scope="module")
def bucket(image_paths, environment):
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        environment.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1,localhost",
    }.items():
        environment.setenv(name, value)
    s3._get_client.cache_clear()
    client = s3._get_client()
    client.create_bucket(Bucket="album")
    for image_path in image_paths:
        client.put_object(Bucket="album", Key=f"photos/{image_path.name}", Body=image_path.read_bytes())
    for key in ("photos/broken.jpg", "photos/notes.txt", "photos/.hidden.jpg", "photos-old/a.jpg"):
        client.put_object(Bucket="album", Key=key, Body=b"text")
    yield "s3://album"
    server.stop()
    s3._get_client.cache_clear()


@pytest.fixture(scope="module")
def nodes(bucket, environment, tmp_path_factory):
    # Even with usage reports off, a head node queries the cloud providers' metadata endpoints,
    # unless it finds this file in its home directory.
    home = tmp_path_factory.mktemp("home")
    (home / BOOTSTRAP_CONFIG_NAME).write_text("{}")
    environment.setenv("HOME", str(home))
    for name, value in DISABLE_USAGE_REPORTS.items():
        environment.setenv(name, value)
    environment.setenv("RAY_worker_niceness", "0")  # on a busy machine, the default starves them
    environment.setenv("HF_HUB_OFFLINE", "1")
    # Otherwise Ray replaces 127.0.0.1 with the address of the machine's outward interface.
    environment.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray
    from ray.cluster_utils import Cluster

    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was set up"
    ray_cluster = Cluster()
    ray_cluster.cache_directory = home / "cache"
    with pytest.MonkeyPatch.context() as patch:  # the workers do not share the driver's cache
        patch.setenv("WORDSIGHT_CACHE", str(ray_cluster.cache_directory))
        ray_cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, no_monitor=True)
        ray_cluster.add_node(node_ip_address="127.0.0.1")
    yield ray_cluster
    ray.shutdown()
    ray_cluster.shutdown()


def run_tag(tagger, *arguments):
    return CliRunner().invoke(app, ["tag", str(tagger), *map(str, arguments)], catch_exceptions=False)


def read_scores(url):
    text = io.TextIOWrapper(s3.read_object(url))
    return np.array([line.split(",")[1:] for line in text.readlines()[1:]], np.float32)


def test_class_list_is_adapted_to_s3_prefix_without_cache(bucket, backbones, tmp_path, monkeypatch):
    monkeypatch.setattr(collection_adaptation, "MIN_ADAPTATION_IMAGES", IMAGE_COUNT)
    (tmp_path / "pets.txt").write_text("cat\ndog\n")
    result = run_tag(tmp_path / "pets.txt", f"{bucket}/photos", "--backbone", backbones["vit"], "--no-cache")
    assert f"adapted to {IMAGE_COUNT} images" in result.stderr
    assert f"{IMAGE_COUNT} tagged ({IMAGE_COUNT} encoded), 1 failed" in result.stderr


def test_s3_prefix_is_tagged_like_directory(bucket, image_paths, tiny_tagger):
    for encoded in (IMAGE_COUNT, 0):
        result = run_tag(tiny_tagger, f"{bucket}/photos", "--scores", f"{bucket}/scores.csv")
        assert result.exit_code == 3 and f"{bucket}/photos/broken.jpg: not an image" in result.stderr
        assert f"{IMAGE_COUNT} tagged ({encoded} encoded), 1 failed" in result.stderr
    expected = Tagger.load(tiny_tagger).probabilities(image_paths)
    np.testing.assert_allclose(read_scores(f"{bucket}/scores.csv"), expected, atol=1e-5)
    with pytest.raises(OSError, match="NoSuchBucket"):
        run_tag(tiny_tagger, "s3://missing/photos")


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(slices, "MIN_MEAN_SIZE", 4)
    monkeypatch.setattr(slices, "MAX_MEAN_SIZE", 4)


def read_s3_parts(url):
    part_urls = [location for location, _ in s3.list_objects(url) if location.endswith(".parquet")]
    return pl.concat(pl.read_parquet(s3.read_object(part_url)) for part_url in part_urls).sort("path")


def test_rerun_replaces_stale_parts_in_s3(bucket, tiny_tagger, small_slices):
    for options in (["--threshold", "0"], []):
        run_tag(tiny_tagger, f"{bucket}/photos", "-o", f"{bucket}/local/", *options)
    run_tag(tiny_tagger, f"{bucket}/photos", "-o", f"{bucket}/local.parquet")
    expected = pl.read_parquet(s3.read_object(f"{bucket}/local.parquet"))
    assert_frame_equal(read_s3_parts(f"{bucket}/local/"), expected, abs_tol=1e-4)
    result = run_tag(tiny_tagger, f"{bucket}/photos", "-o", f"{bucket}/local/", "--no-cache")
    assert f"{IMAGE_COUNT} tagged (0 encoded), 1 failed" in result.stderr


@needs_ray
def test_workers_write_parts_despite_killed_worker_and_cache_nothing(
    nodes, bucket, tiny_tagger, small_slices, tmp_path, monkeypatch
):
    run_tag(tiny_tagger, f"{bucket}/photos", "-o", tmp_path / "expected.parquet")
    map_jobs = cluster.map_jobs

    def map_jobs_and_crash(run_job, jobs):
        def run_or_crash(files):
            if any(file.path.endswith("12.png") for file in files) and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), 9)
            return run_job(files)

        return map_jobs(run_or_crash, jobs)

    monkeypatch.setenv("WORDSIGHT_RAY", nodes.address)
    monkeypatch.setattr(cluster, "map_jobs", map_jobs_and_crash)
    shutil.rmtree(nodes.cache_directory, ignore_errors=True)
    result = run_tag(tiny_tagger, f"{bucket}/photos", "--no-cache", "-o", f"{bucket}/cluster/")
    assert f"{IMAGE_COUNT} tagged ({IMAGE_COUNT} encoded), 1 failed" in result.stderr
    assert (tmp_path / "killed").exists() and not list(nodes.cache_directory.glob("*"))
    expected = pl.read_parquet(tmp_path / "expected.parquet")
    assert_frame_equal(read_s3_parts(f"{bucket}/cluster/"), expected, abs_tol=1e-4)


@needs_ray
def test_workers_apply_thresholds_and_answers_and_driver_caches_results(
    nodes, image_paths, tiny_tagger, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # a worker has another working directory
    replace(Tagger.load(tiny_tagger), thresholds={"red car": 0.1}).save("pets")
    shutil.copytree(image_paths[0].parent, "photos")
    Path("photos/broken.jpg").write_text("text")
    Path("pets-answers.csv").write_text("path,cat,dog\nphotos/01.png,1,0\nphotos/02.png,0,1\n")
    expected = run_tag("pets", "photos", "--no-cache", "-o", "expected.parquet")
    monkeypatch.setenv("WORDSIGHT_RAY", nodes.address)
    monkeypatch.setattr(cluster, "_plan_workers", lambda _: ({"num_cpus": 1}, 1))
    for encoded_count in (IMAGE_COUNT, 0):
        shutil.rmtree(nodes.cache_directory, ignore_errors=True)
        result = run_tag("pets", "photos", "-o", "tags.parquet")
        assert result.stderr == expected.stderr.replace(f"{IMAGE_COUNT} encoded", f"{encoded_count} encoded")
        assert_frame_equal(pl.read_parquet("tags.parquet"), pl.read_parquet("expected.parquet"), abs_tol=1e-4)


def test_class_list_has_same_adaptation_when_jobs_hash_and_tag(image_paths, backbones, tmp_path, monkeypatch):
    def map_jobs_in_process(run_job, jobs):
        for job in jobs:
            with monkeypatch.context() as patch:
                patch.delenv("WORDSIGHT_RAY")
                result = run_job(job)
            yield result

    monkeypatch.setattr(cluster, "map_jobs", map_jobs_in_process)
    monkeypatch.setattr(collection_adaptation, "MIN_ADAPTATION_IMAGES", 20)
    for module in (image_sample, file_tagger):
        monkeypatch.setattr(module, "MAX_ADAPTATION_IMAGES", 20)
    (tmp_path / "pets.txt").write_text("cat\ndog\n")
    tables = []
    for address in ("", "in-process"):
        monkeypatch.setenv("WORDSIGHT_RAY", address)
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / f"data-{address}"))
        options = "--backbone", backbones["vit"], "--scores", tmp_path / "scores.csv"
        result = run_tag(tmp_path / "pets.txt", image_paths[0].parent, *options)
        assert "adapted to 20 images of this collection, without labels" in result.stderr
        tables.append(pl.read_csv(tmp_path / "scores.csv"))
    assert_frame_equal(*tables, abs_tol=1e-4)


@needs_ray
def test_encode_stages_write_same_shards_on_cluster(nodes, image_paths, backbones, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    params = {"backbone": backbones["vit"], "view": {"size": None, "tiles": 1}}
    Path("params.yaml").write_text(json.dumps(params))
    names = [
        os.path.relpath(image_path) for image_path in image_paths
    ]  # a worker has another working directory
    write_frame(Path("images.parquet"), pl.DataFrame({"path": names, "id": names, "sha256": names}))
    texts = {"text": ["a cat", "two dogs"], "labels": [[0], [1]], "source": "user"}
    write_frame(Path("texts.parquet"), pl.DataFrame(texts))
    written = []
    for run_name, address in (("here", ""), ("cluster", nodes.address)):
        monkeypatch.setenv("WORDSIGHT_RAY", address)
        monkeypatch.setenv("WORDSIGHT_CACHE", str(tmp_path / f"{run_name}-cache"))
        encode_images.main(Path("images.parquet"), Path(run_name, "images"))
        encode_texts.main(Path("texts.parquet"), Path(run_name, "texts"))
        written.append({file.relative_to(run_name): file.read_bytes() for file in Path(run_name).glob("*/*")})
    assert len(written[0]) == 4 and written[0] == written[1]


@needs_ray
def test_each_node_runs_jobs_with_driver_precision_and_its_cpu_share(nodes, tmp_path, monkeypatch):
    def describe_worker(_):
        import ray

        (tmp_path / ray.get_runtime_context().get_node_id()).touch()
        deadline = time.monotonic() + 300
        while len(list(tmp_path.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        return os.environ["WORDSIGHT_PRECISION"], os.process_cpu_count(), len(list(tmp_path.iterdir()))

    monkeypatch.setenv("WORDSIGHT_RAY", nodes.address)
    monkeypatch.setattr(cluster, "get_image_precision", lambda: "fp32")  # as on a driver with other hardware
    assert list(cluster.map_jobs(describe_worker, range(2))) == [("fp32", 1, 2)] * 2


def test_worker_with_other_version_rejects_job():
    worker = cluster._Worker(lambda job: job, "another", has_temporary_cache=False)
    assert "install the same versions" in str(worker.run_job("job"))


def test_manual_disables_ray_reporting_as_tests_do():
    manual = (Path(__file__).parents[1] / "docs/cluster.md").read_text(encoding="utf-8")
    before_start = manual.partition("ray start")[0]
    assert all(f"{name}={value}" in before_start for name, value in DISABLE_USAGE_REPORTS.items())
    assert f"echo '{{}}' > ~/{BOOTSTRAP_CONFIG_NAME}" in before_start


@needs_ray
def test_worker_input_error_is_one_line(nodes, monkeypatch):
    monkeypatch.setenv("WORDSIGHT_RAY", nodes.address)
    read = cluster.distribute_encoding(lambda paths: [[path.read_bytes() for path in paths]], 1)
    with pytest.raises(InputError, match=r"^on a Ray worker: .*No such file or directory: '/no/such.jpg'$"):
        list(read([Path("/no/such.jpg")]))
