"""Results do not depend on the SQL settings of the caller's session."""

import threading

import pandas as pd
import pyarrow.parquet as pq
import pytest

from tempcf import TempcfError, load
from tempcf.ml import RecommenderModel
from tempcf.spark.conf import override_conf
from tempcf.spark.session import use_caller_session

NONDEFAULT_SETTINGS = {
    "spark.sql.ansi.doubleQuotedIdentifiers": "true",
    "spark.sql.ansi.enabled": "false",
    "spark.sql.caseSensitive": "true",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "7",
    "spark.sql.execution.arrow.useLargeVarTypes": "true",
    "spark.sql.files.ignoreCorruptFiles": "true",
    "spark.sql.files.maxRecordsPerFile": "10",
    "spark.sql.groupByAliases": "false",
    "spark.sql.legacy.timeParserPolicy": "LEGACY",
    "spark.sql.parquet.inferTimestampNTZ.enabled": "false",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MILLIS",
    "spark.sql.parser.escapedStringLiterals": "true",
    "spark.sql.parser.quotedRegexColumnNames": "true",
    "spark.sql.retainGroupColumns": "false",
    "spark.sql.session.timeZone": "Asia/Tokyo",
    "spark.sql.sources.default": "json",
    "spark.sql.sources.useV1SourceList": "",
    "spark.sql.timestampType": "TIMESTAMP_NTZ",
}


def read_feature_files(directory):
    """Every Parquet file's rows, keyed by its directory and, unless Spark generated it, its name."""
    (data_directory,) = directory.glob("data-*")
    return {
        (str(path.parent.relative_to(data_directory)), path.name[:10]): pq.ParquetFile(path).read().to_pylist()
        for path in data_directory.rglob("*.parquet")
    }


def test_features_are_the_same_under_nondefault_settings(run_cli, spark, artifacts, tmp_path):
    ratings = artifacts.rating_rows[artifacts.rating_rows["user"] < 40]
    ratings.assign(time=pd.to_datetime(ratings["time"], unit="us").dt.strftime("%d/%m/%y %H:%M")).to_csv(
        tmp_path / "ratings.csv", index=False
    )
    (tmp_path / "users.csv").write_text("user,band\n" + "".join(f"{user},b{user % 3}\n" for user in range(40)))
    command = ["featurize", "--ratings", tmp_path / "ratings.csv", "--users", tmp_path / "users.csv", "--shards", 1]
    command += ["--time-format", "dd/MM/yy HH:mm", "--where", 'string(item) != "3"']
    run_cli(*command, "--out", tmp_path / "expected")
    with override_conf(spark, NONDEFAULT_SETTINGS):
        run_cli(*command, "--out", tmp_path / "actual")
        assert {name: spark.conf.get(name) for name in NONDEFAULT_SETTINGS} == NONDEFAULT_SETTINGS
    assert read_feature_files(tmp_path / "actual") == read_feature_files(tmp_path / "expected")


def test_lazy_results_are_the_same_under_nondefault_settings(spark, artifacts):
    pairs = pd.DataFrame({"user": ["1", "2", "guest"], "item": "3", "time": "2020-06-03 02:00:00"})
    frame = spark.createDataFrame(pairs)
    predictor = load(artifacts.combined)
    model = RecommenderModel(artifacts.combined, timeCol="time")
    with override_conf(spark, NONDEFAULT_SETTINGS):
        predictions = [row.prediction for row in model.transform(frame).collect()]
        recommendations = model.recommendForUserSubset(frame, 3).collect()
        with pytest.raises(TempcfError, match="timeParserPolicy is LEGACY"):
            model.setSettings({"time_format": "yyyy-MM-dd HH:mm:ss"}).transform(frame)
    assert predictions == pytest.approx(predictor.predict(pairs)["prediction"].tolist())
    assert {row.user: [entry.item for entry in row.recommendations] for row in recommendations} == {
        user: predictor.recommend(user, 3)["item"].tolist() for user in pairs["user"]
    }


@pytest.mark.parametrize(
    ("caller_settings", "expression", "expected"),
    [
        ({"spark.sql.session.timeZone": "Asia/Tokyo"}, "unix_seconds(time)", 86_400 - 9 * 3600),
        ({"spark.sql.legacy.timeParserPolicy": "LEGACY"}, "year(to_date(day, 'dd/MM/yy'))", 1999),
    ],
)
def test_a_lazy_input_keeps_its_rows(spark, tmp_path, caller_settings, expression, expected):
    (tmp_path / "rows.csv").write_text("1970-01-02 00:00:00,31/12/99\n")
    with override_conf(spark, caller_settings):
        frame = spark.read.csv(str(tmp_path / "rows.csv"), "time timestamp, day string").selectExpr(expression)
        with use_caller_session(spark, inputs=[[frame]]):
            assert frame.toDF("value").collect()[0].value == expected
    assert not frame.is_cached


def test_overlapping_jobs_restore_the_settings_once(spark):
    name = "spark.sql.files.maxRecordsPerFile"
    first_started = threading.Event()
    second_started = threading.Event()

    def run_first_job():
        with use_caller_session(spark):
            first_started.set()
            second_started.wait(60)

    with override_conf(spark, {name: 10}):
        thread = threading.Thread(target=run_first_job)
        thread.start()
        first_started.wait(60)
        with use_caller_session(spark):
            second_started.set()
            thread.join()
            assert spark.conf.get(name) == "0"
        assert spark.conf.get(name) == "10"
