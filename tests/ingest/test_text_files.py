"""Each common variant of a text file gives the same rows, or an error that names the cause."""

import gzip
import json

import pytest

from tempcf.errors import TempcfError

CLEAN = "user,item,rating,time\n007,é,4.5,1700000000\nNA,b,3,1700000100\n"
ROWS = [("007", "é", 4.5, 1700000000), ("NA", "b", 3.0, 1700000100)]
BODY = CLEAN.partition("\n")[2]

FILE_VARIANTS = {
    "semicolons and decimal commas": (CLEAN.replace(",", ";").replace(".", ","), {}),
    "quoted decimal comma, CRLF, BOM": ("\ufeff" + CLEAN.replace("4.5", '"4,5"').replace("\n", "\r\n"), {}),
    "title, blank rows, padding": ("Export, March,,\n,,,\n User ID , Item ID ,RATING,Time\n\n" + BODY + ",,,\n", {}),
    "headerless tabs below a comment": ("# exported today\n" + BODY.replace(",", "\t"), {}),
    "concatenated": (CLEAN.replace("\nNA", "\n\ufeffuser,item,rating,time\nNA"), {}),
    "line break in a review": (
        'text,user,item,rating,time\n"a ""b"",\nc",007,é,4.5,1700000000\n,NA,b,3,1700000100\n',
        {},
    ),
    "code fence": (f"```csv\n{CLEAN}```\n", {}),
    "custom names": ("who,what,n,${x}`\n" + BODY, {"columns": "user=who,item=what,rating=n,time=${x}`"}),
    "custom names with a comma, as a mapping": (
        '"last, first",a=b,rating,time\n' + BODY,
        {"columns": {"user": "last, first", "item": "a=b"}},
    ),
    "custom names, in order": ("who,what,n,at\n" + BODY, {"columns": "user,item,rating,time"}),
    "other separator": (CLEAN.replace(",", "^"), {"separator": "^"}),
    "Windows": (CLEAN.encode("cp1252"), {"encoding": "windows-1252"}),
    "Excel's Unicode text": (CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"), {"encoding": "utf-16"}),
    "JSON array": (
        '[\n{"user": "007", "item": "é", "rating": 4.5, "time": 1700000000},\n'
        '{"time": 1700000100, "user": "NA", "item": "b", "rating": "3"}\n]',
        {},
    ),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variant_gives_the_same_rows(load_ratings, write_file, variant):
    content, settings = FILE_VARIANTS[variant]
    loaded = load_ratings(write_file(content), **settings)
    assert (loaded.rows, loaded.rejected) == (ROWS, {})


@pytest.mark.parametrize("template", ["user,item,rating\n{}", "{}"], ids=["csv", "json"])
def test_boolean_ratings(load_ratings, write_file, template):
    ratings = {"true": 1, "FALSE": 0, "True": 1, "f": 0, "T": 1, "no": 0, "Yes": 1, "0": 0}
    if template == "{}":
        lines = [json.dumps({"user": "u", "item": word, "rating": word == "true" or word}) for word in ratings]
    else:
        lines = [f"u,{word},{word}" for word in ratings]
    assert {row[1]: row[2] for row in load_ratings(write_file(template.format("\n".join(lines)))).rows} == ratings


def test_boolean_among_star_ratings_is_rejected(load_ratings, write_file):
    loaded = load_ratings(write_file(CLEAN + "u,a,no,1700000000\n"), max_rejected=0.5)
    assert (loaded.rows, loaded.rejected) == (ROWS, {"rating is not a number": 1})


def test_parts_with_different_headers_and_column_orders(load_ratings, write_file, tmp_path):
    write_file("user,item,rating,time\n007,é,4.5,1700000000\n", "ratings/a.csv")
    write_file(
        gzip.compress("\ufefftimestamp,rating,movieId,note,userId\n1700000100,3,b,x,NA\n".encode()), "ratings/b.csv.gz"
    )
    write_file("Ratings of the shop\n", "ratings/README.md")
    write_file("", "ratings/_SUCCESS")
    assert load_ratings(str(tmp_path / "ratings")).rows == ROWS
    assert load_ratings(str(tmp_path / "ratings/*.csv*")).rows == ROWS


def test_existing_path_is_not_expanded_as_a_glob(load_ratings, write_file):
    write_file(CLEAN.replace("4.5", "1"), "r1.csv")
    assert load_ratings(write_file(CLEAN, "r[1] 100%.csv")).rows == ROWS


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (BODY, {}, "--columns user,item,rating,time"),
        (CLEAN.encode("latin-1"), {}, "line 2 is not UTF-8 text.*--encoding"),
        (CLEAN.encode("utf-16-le").replace(b"\xe9", b"e"), {}, "--encoding"),
        ("who,what,n,at\n" + BODY, {}, "no user column among who, what, n, at"),
        ("user,item,stars,score\n" + BODY, {}, '"stars".*"score".*--columns rating=stars'),
        (CLEAN, {"columns": "user=buyer"}, 'no column "buyer"'),
        (CLEAN, {"columns": "usr=user"}, "not ROLE=NAME"),
        (BODY, {"columns": "user,item,rating,time,more"}, "lists 5 columns, but the file has 4"),
        ('user,item,rating\nu,a,"1,234"\n', {}, '"1,234".*--decimal'),
        ("u1\t5\t4812\t1700000000\n", {}, 'column 3 would be the rating.*"4812"'),
        (CLEAN + "u,a,4,5,1700000000\n", {}, "1 x too many fields"),
        (CLEAN + "u" * 1001 + ",a,4,1700000000\n", {}, "limit of 1000 bytes"),
        ("x" * (5 << 20), {}, "longer than the limit of 4 MB"),
        ("", {}, "the file is empty"),
        ("user,item,rating\n", {}, "there are no rows"),
        (b"PK\x03\x04", {}, "Excel workbook"),
        (gzip.compress(CLEAN.encode()), {}, "Add .gz"),
        (b"PAR1 and no more", {}, "truncated"),
        (CLEAN, {"format": "movielense"}, 'no reader for the format "movielense".*movielens-1m'),
        (CLEAN, {"where": "stars > 3"}, "--where stars > 3.*The columns are user, item, rating, time"),
        (CLEAN, {"where": "rating >"}, "--where rating >.*Syntax error"),
        (CLEAN, {"where": "rating > 5"}, "no row meets --where"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_invalid_file_error_names_the_cause(load_ratings, write_file, content, settings, message):
    with pytest.raises(TempcfError, match=f"(?s){message}"):
        load_ratings(write_file(content), **settings)


def test_invalid_encoding_after_the_head_is_an_error(load_ratings, write_file):
    content = CLEAN.encode() + b"u,a,4,1700000000\n" * 5000 + "Zoë,a,4,1700000000\n".encode("latin-1")
    with pytest.raises(TempcfError, match="is not UTF-8 text"):
        load_ratings(write_file(content), max_rejected=1)


def test_unreadable_source_error_names_the_cause(load_ratings, write_file, tmp_path):
    for source, message in [
        (str(tmp_path / "absent.csv"), "no such file"),
        (str(tmp_path / "*.absent"), "no such file"),
        (write_file(CLEAN, "_hidden.csv"), "Spark skips"),
        (write_file(CLEAN, "plain.csv.gz"), "not compressed as its suffix indicates"),
        (write_file(gzip.compress(CLEAN.encode())[:-20], "short.csv.gz"), "truncated"),
        ([write_file(CLEAN), write_file('{"user": 1}', "more.json")], "more.json is json"),
        ([write_file(CLEAN), write_file("user,item,rating\nu,a,1\n", "untimed.csv")], "only one has a time column"),
        ("nowhere://bucket/ratings", 'no connector for "nowhere://"'),
        ("table:absent", "no table `absent`"),
    ]:
        with pytest.raises(TempcfError, match=message):
            load_ratings(source)
