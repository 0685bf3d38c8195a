import pytest

from ckptfs.errors import UsageError
from ckptfs.text import units

READ = {
    units.parse_size: {
        "500GB": 500 * 10**9,
        "500g": 500 * 10**9,
        "1.5 TiB": 3 << 39,
        "16Gi": 16 << 30,
        "2\xa0gibibytes": 2 << 30,
        "4.35 kilobytes": 4350,
        " 12 B ": 12,
        "1_000": 1000,
        1e9: 10**9,
        0: 0,
    },
    units.parse_rate: {
        "50MB/s": 50e6,
        "50 MBps": 50e6,
        "1MiB": 1 << 20,
        "1Gbps": 125e6,
        "80 Mb/s": 10e6,
        9: 9,
    },
    units.parse_duration: {
        "36h": 129600,
        "7 Days": 604800,
        "1h30m": 5400,
        "1 hour, 30 minutes": 5400,
        "1.5min": 90,
        "250ms": 0.25,
        "2w": 1209600,
        "0": 0,
        0.5: 0.5,
    },
    units.parse_count: {"3": 3, "10_000": 10000, "1e4": 10000, 3.0: 3},
    units.parse_percent: {"10%": 10, "12.5 %": 12.5, 0: 0},
    units.parse_switch: {"Yes": True, "1": True, "off": False, False: False},
}
REFUSED = {
    units.parse_size: ["", "GB", "-1GB", "1,5GB", "5 gorillas", "50%", "1e99", True, "9" * 5000, [1]],
    units.parse_duration: ["", "h", "-1h", "1h30", "1:30", "1,5h", "nan", float("inf"), True],
    units.parse_count: ["1.5", "1.000", "1,000", "-1", "three", True],
    units.parse_percent: ["101", "-1", "nan"],
    units.parse_switch: ["", "maybe", 2],
}


@pytest.mark.parametrize("parse", READ)
def test_usual_spellings(parse):
    assert {text: parse(text) for text in READ[parse]} == READ[parse]


@pytest.mark.parametrize("parse", REFUSED)
def test_what_could_be_misread_is_refused(parse):
    for value in REFUSED[parse]:
        with pytest.raises(UsageError):
            parse(value)


def test_what_is_printed_reads_back():
    sizes = {0: "0 B", 999: "999 B", 999_600: "1 MB", 1_536_000_000: "1.54 GB"}
    durations = {0: "0 s", 0.25: "0.25 s", 59.7: "1 min", 5400: "1 h 30 min", 90061: "1 d 1 h"}
    for size, text in sizes.items():
        assert units.format_size(size) == text
        assert units.parse_size(text) == pytest.approx(size, rel=0.01)
    for seconds, text in durations.items():
        assert units.format_duration(seconds) == text
        assert units.parse_duration(text) == pytest.approx(seconds, rel=0.01)
