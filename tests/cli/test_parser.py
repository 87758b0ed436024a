"""Parsing and validation of the command line."""

from pathlib import Path

import pytest

from tempcf.applicability import CONDITIONS, JOB_SETTINGS
from tempcf.cli.parser import parse_arguments
from tempcf.models.registry import build_registry
from tempcf.settings.job import JobSettings


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("train --out OUT", 2, "train needs --features"),
        ("train --features f --out OUT --set rnak=3", 2, "Did you mean rank?"),
        ("train --features f --out OUT --rank many", 2, "rank: Input should be a valid integer"),
        ("train --features f --out OUT --color red", 2, "unrecognized arguments"),
        ("train --features missing --out OUT", 1, "does not exist"),
        ("featurize --ratings missing.csv --out OUT", 1, "missing.csv"),
        ("featurize --ratings r --holdout last:half --out OUT", 2, "is not a holdout"),
        ("run --ratings r --model best --out OUT", 1, "no such model"),
        ("score --model-dir m --pairs p --as-of yesterday --out OUT", 2, "is not a date"),
        (
            "score --model-dir m --pairs p --out OUT --set spark.sql.sources.partitionOverwriteMode=dynamic",
            2,
            "--overwrite replaces every partition",
        ),
        ("generate --ratings-count 5 --user-count 9 --out OUT", 2, "cannot have 5 ratings"),
    ],
)
def test_invalid_arguments_print_one_line_and_write_nothing(run_cli, tmp_path, arguments, status, message):
    error = run_cli(*arguments.replace("OUT", str(tmp_path / "out")).split(), status=status)
    assert message in error
    assert error.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_an_option_overrides_set_which_overrides_the_config(tmp_path):
    (tmp_path / "c.yaml").write_text("features: f\nout: m\nrank: 1\nepochs: 1\nseed: 1\n")
    _, paths, settings = parse_arguments(
        ["train", f"--config={tmp_path / 'c.yaml'}", "--set=rank=2", "--set=epochs=2", "--rank=3"]
    )
    assert (paths.features, settings.rank, settings.epochs, settings.seed) == ("f", 3, 2, 1)


def test_a_config_may_repeat_a_pinned_sql_setting_but_not_change_it(run_cli, tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text("features: f\nout: m\nspark:\n  spark.sql.ansi.enabled: true\n")
    assert parse_arguments(["train", f"--config={config}"])[2].spark == {"spark.sql.ansi.enabled": True}
    config.write_text(config.read_text().replace("true", "false"))
    assert "spark.sql.ansi.enabled=False cannot be applied" in run_cli("train", "--config", config, status=2)


def test_the_maximum_seed_works_in_every_job(run_cli, tmp_path):
    seed = ["--seed", 2**63 - 1]
    run_cli("generate", "--ratings-count", 500, *seed, "--out", tmp_path / "ratings")
    features = tmp_path / "features"
    run_cli("featurize", "--ratings", tmp_path / "ratings", "--holdout", "random:0.1", *seed, "--out", features)
    training = ["--model", "blf", "--rank", 4, "--method", "bayes", "--epochs", 10]
    run_cli("train", "--features", features, *training, *seed, "--out", tmp_path / "model")
    assert "seed: Input should be less than" in run_cli("generate", "--seed", 2**63, "--out", tmp_path / "x", status=2)


def test_models_are_listed_with_their_formulas(run_cli):
    lines = dict(line.split(maxsplit=1) for line in run_cli("models").splitlines())
    assert list(lines) == list(build_registry(8))
    assert lines["linear"] == "mu + b[u] + b[i] + b[i,bin(t)] + alpha[u]*dev(u,t)"


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        ("recommend --model-dir m --out OUT --format delta", "--format"),
        ("recommend --model-dir m --out OUT --users u --where item>3", "--where"),
        ("recommend --model-dir m --out OUT --deny d --user-columns user=who", "--user-columns"),
        ("score --model-dir m --pairs p --recent r --out OUT --scale 1-5", "--scale"),
        ("score --model-dir m --pairs p --out OUT --recent-where item>3", "--recent-where"),
        ("score --model-dir m --pairs p --out OUT --set deny=d", "--deny"),
        ("evaluate --model-dir m --features f --where item>3", "--where"),
        ("evaluate --model-dir m --features f --min-item-ratings 3", "--min-item-ratings"),
        ("featurize --ratings r --out OUT --set rank=8", "--rank"),
        ("featurize --ratings r --out OUT --user-features age", "--user-features"),
        ("train --features f --out OUT --model blf --hidden 8", "--hidden"),
        ("train --features f --out OUT --set neighbours=8", "--neighbours"),
        ('train --features f --out OUT --set terms=[{"bias":"user"}] --rank 8', "--rank"),
        ("run --ratings r --out OUT --set per=item", "--per"),
        ("report --features f --out OUT --set model=blf", "--model"),
        ("generate --out OUT --set shards=2", "--shards"),
    ],
)
def test_a_setting_without_effect_is_rejected(run_cli, tmp_path, arguments, option):
    error = run_cli(*arguments.replace("OUT", str(tmp_path / "out")).split(" "), status=2)
    assert option in error
    assert "does not apply" in error or "has no effect" in error


@pytest.mark.parametrize(
    "arguments",
    [
        "recommend --model-dir m --out o --recent r --format delta --where item>3",
        "recommend --model-dir m --out o --allow business.json --format yelp",
        "evaluate --model-dir m --test t --where item>3 --scale 1-5",
        "train --features f --out o --model tdlf-v --hidden 8 --set spark.task.cpus=2",
        "run --ratings r --out o --top 3 --set per=item",
        "report --features f --out o --set workers=2",
    ],
)
def test_a_setting_with_an_effect_is_accepted_with_any_config(tmp_path, arguments):
    (tmp_path / "all.yaml").write_text("neighbours: 5\nshards: 2\nexplain: true\nuser_features: age\npairs: p\n")
    job, _, settings = parse_arguments([*arguments.split(), "--config", str(tmp_path / "all.yaml")])
    assert (job, settings.shards) == (arguments.split()[0], 2)


def test_every_setting_is_read_by_a_job():
    used_names = {name for names in JOB_SETTINGS.values() for name in names}
    assert set(JobSettings.model_fields) - used_names == {"master", "spark"}
    assert {name for condition in CONDITIONS for name in condition.names} <= used_names


def test_item_features_need_an_item_file_which_a_preset_may_find(run_cli, artifacts, tmp_path):
    options = ["--item-features", "genres", "--shards", 1, "--out", tmp_path / "out"]
    assert "only with --items" in run_cli("featurize", "--ratings", artifacts.ratings, *options, status=2)
    run_cli("featurize", "--ratings", Path(__file__).parents[1] / "ingest/formats/movielens-10m/ratings.dat", *options)
    assert artifacts.manifest(tmp_path / "out")["feature_names"]["item"]


def test_train_uses_the_executors_of_an_active_cluster_session(run_cli, spark, artifacts, tmp_path, monkeypatch):
    sessions = []
    monkeypatch.setattr("tempcf.cluster.train.train", lambda session, *arguments: sessions.append(session))
    monkeypatch.setattr(spark.sparkContext, "master", "spark://cluster")
    monkeypatch.setattr("tempcf.spark.session.distribute_package", lambda session: None)
    run_cli("train", "--features", artifacts.features, "--out", tmp_path / "model")
    assert sessions == [spark]
