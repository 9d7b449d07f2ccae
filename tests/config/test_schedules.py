from datetime import UTC, datetime

import pytest
from celery.schedules import crontab
from cronsim import CronSim, CronSimError
from hypothesis import assume, given
from hypothesis import strategies as st

MONTHS = ["jan", "February", "mar", "april", "may", "june", "July", "sept", "nov", "december"]
DAYS = ["sun", "Sunday", "monday", "tues", "WED", "thurs", "fri", "saturday"]


def field(lowest, highest, names=()):
    value = st.sampled_from([*map(str, range(lowest, highest + 1)), *names, *names])
    span = st.builds("{}-{}".format, value, value) | st.just("*")
    term = value | span | st.builds("{}/{}".format, span, st.integers(1, 12))
    return st.lists(term, min_size=1, max_size=2).map(",".join)


def schedules(last_weekday):
    fields = field(0, 59), field(0, 23), field(1, 28), field(1, 12, MONTHS)
    return st.tuples(*fields, field(0, last_weekday, DAYS))


def section(text):
    return f"[cron:c]\nqueue = q\nschedule = {text}"


def parsed(text):
    return CronSim(text, datetime(2030, 1, 1, tzinfo=UTC))


@given(schedules(6))
def test_each_field_means_what_it_means_to_celery(read, fields):
    ours = parsed(read(section(" ".join(fields))).crons["c"].schedule)
    theirs = crontab.from_string(" ".join(fields))
    assert (ours.minutes, ours.hours) == (theirs.minute, theirs.hour)
    assert (ours.days, ours.months) == (theirs.day_of_month, theirs.month_of_year)
    assert {day % 7 for day in ours.weekdays} == theirs.day_of_week


@given(schedules(7))
def test_a_schedule_that_needs_no_respelling_keeps_its_saved_text(read, fields):
    def is_plain(position, text):
        try:
            return parsed(" ".join(["*"] * position + [text] + ["*"] * (4 - position)))
        except CronSimError:
            return None

    plain = [text if is_plain(position, text) else "*" for position, text in enumerate(fields)]
    assume(set(plain) != {"*"})
    assert read(section(" ".join(plain))).crons["c"].schedule == " ".join(plain)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("@midnight", "0 0 * * *"),
        ("@ANNUALLY", "0 0 1 1 *"),
        ("0 7 * * monday-saturday", "0 7 * * mon-sat"),
        ("0, 30 22-2 * * sat-sun", "0,30 22,23,0,1,2 * * 6,0"),
        ("0 7 * * monday#1", "0 7 * * mon#1"),
        ("0 7 LW * 5L", "0 7 LW * 5L"),
    ],
)
def test_spellings(read, text, expected):
    assert read(section(text)).crons["c"].schedule == expected


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("@reboot", "autorestart = no"),
        ("@midnihgt", "did you mean @midnight?"),
        ("0 7 * * monfri", "bad day-of-week"),
        ("0 7 * * friL", "bad day-of-week"),
        ("0 25-2 * * *", "bad hour"),
        ("0 22-2/0 * * *", "bad hour"),
    ],
)
def test_what_cannot_be_read_surely_is_refused(mistakes, text, reason):
    assert reason in mistakes(section(text))[0]
