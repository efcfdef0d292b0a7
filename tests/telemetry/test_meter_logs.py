"""One recording in every spelling: 5 V, and a current that climbs from 2 A to 4 A in 10 s. That is 150 J."""

from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taktd.telemetry.errors import MeterLogError
from taktd.telemetry.meter.log import read_meter_log
from taktd.telemetry.meter.options import MeterOptions

START = datetime(2026, 3, 14, 23, 59, 55, tzinfo=timezone.utc)


def rows(template, step_s=0.5):
    lines = []
    for index in range(round(10 / step_s) + 1):
        t = index * step_s
        a, j = 2 + t / 5, 10 * t + t * t / 2
        fields = {
            "t": t,
            "ms": round(1000 * t),
            "a": a,
            "ua": round(1e6 * a),
            "w": 5 * a,
            "mw": round(5000 * a),
            "j": j,
        }
        at = START + timedelta(seconds=t)
        lines.append(
            template.format(
                **fields, wh=j / 3600, at=at, epoch=at.timestamp(), epoch_ms=round(1000 * at.timestamp()), i=index
            )
        )
    return "\n".join(lines) + "\n"


def commas(text):
    return text.replace(".", ",")


PLAIN = "time (s),power (W)\n" + rows("{t},{w}")
LOGS = {
    "plain": PLAIN,
    "joulescope": "#= header\n#= start_time=1773532795\ntime,current,voltage,power,charge,energy\n"
    + rows("{t},{a},5,{w},0,{j}"),
    "joulescope without a header": rows("{t},{a},5,{w},0,{j}"),
    "fnirsi": "\ntimestamp sample_in_packet voltage_V current_A dp_V dn_V temp_C_ema energy_Ws capacity_As\n"
    + rows("{epoch:.3f} 0 5.00000 {a:7.5f} 0.600 0.600 25.100 {j:.6f} 0.1"),
    "nvidia-smi": "timestamp, name, power.draw [W], power.limit [W]\n"
    + rows("{at:%Y/%m/%d %H:%M:%S.%f}, RTX 4090, {w:.2f} W, 450.00 W"),
    "tegrastats on Orin Nano": rows(
        "{at:%m-%d-%Y %H:%M:%S} RAM 1/7620MB CPU [2%@729] VDD_IN {mw}mW/1mW VDD_SOC 900mW/9mW", 1
    ),
    "tegrastats on AGX Orin": rows(
        "{at:%m-%d-%Y %H:%M:%S} VDD_GPU_SOC {mw}mW/1mW VDD_CPU_CV 0mW/1mW VIN_SYS_5V0 0mW/1mW "
        "VDDQ_VDD2_1V8AO 700mW/1mW",
        1,
    ),
    "german spreadsheet": "sep=;\nMessung vom 14.03.2026\n\nDatum;Uhrzeit;Leistung [W]\n"
    + rows("{at:%d.%m.%Y};{at:%H:%M:%S};{w:.0f},00", 1),
    "quoted decimal commas": '"t/s","P/W"\n' + rows('"{t}";"{w}"').replace(".", ",").replace(";", ","),
    "title rows and a row of units": "Model,WT310\nInterval,500\n\nNo,Time,U,I\n,s,V,A\n"
    + rows("{i},{t},5,{a}")
    + "Total,,,99\n",
    "a row of units with blanks": "Time S,Power M W,note\ns,-,\n" + rows("{t},{mw},ok"),
    "tabs and units in the cells": "Elapsed\tDraw\n" + rows("{ms} ms\t{mw} mW"),
    "bars and grouped thousands": "time_ms|power_mW\n" + rows("{ms:,.1f}|{mw:,.1f}"),
    "aligned with spaces": "# time [s]   power [W]\n" + rows("{t:8.2f} {w:10.3f}"),
    "iso with zones": "time,Watts\n" + rows("{at:%Y-%m-%dT%H:%M:%S.%f}Z,{w}"),
    "epoch milliseconds": "ts,power_w\n" + rows("{epoch_ms},{w}"),
    "time of day across midnight": "Time,Power(W)\n" + rows("{at:%H:%M:%S.%f},{w}"),
    "american dates": "Date Time,Power (W)\n" + rows("{at:%m/%d/%Y %I:%M:%S %p},{w}", 1),
    "cumulative watt-hours": "time_s;Energy (Wh)\n" + commas(rows("{t};{wh:.12f}")),
    "newest first": "time (s),power (W)\n" + "\n".join(rows("{t},{w}").split()[::-1]),
    "a repeated header, a blank and a cut line": PLAIN.replace("5.0,15", "\ntime (s),power (W)\n5.0,15") + "10.",
    "one row without a reading": PLAIN.replace("5.0,15.0", "5.0,[N/A]"),
    "a clock that steps back": PLAIN.replace("4.5,14.5\n5.0,15.0", "5.0,15.0\n4.5,14.5"),
}
# With the message that names the option, and the option that settles it.
AMBIGUOUS = {
    "--supply-volts": ("Timestamp(ms),Current(uA),D0-D7\n" + rows("{ms},{ua},00000000"), {"supply_volts": 5}),
    "--power": ("time (s),in (W),out (W)\n" + rows("{t},{w},1"), {"power": "in"}),
    "--unit": ("time (s),energy\n" + rows("{t},{j}"), {"unit": "J"}),
    "--time-unit": ("timestamp,power (W)\n" + rows("{ms},{w}"), {"time_unit": "ms"}),
    "--interval": ("power.draw [W]\n" + rows("{w} W"), {"interval_s": 0.5}),
    "--decimal": ("time (s);power (mW)\n" + rows("{t:.0f};{mw:,}", 1), {"decimal": "."}),
    "--select": ("timestamp, index, power.draw [W]\n" + rows("{at}, 0, 99 W\n{at}, 1, {w} W"), {"select": "1"}),
    "--date-order": (
        "time,power (W)\n" + rows("{at:%d/%m/%Y %X},{w}", 1).replace("14/", "04/").replace("15/", "05/"),
        {"date_order": "dmy"},
    ),
    "--amps or --energy": (rows("{t},{w}"), {"time": "1", "power": "2", "unit": "W"}),
}


def read(folder, text, encoding="utf-8", **options):
    (folder / "log.csv").write_bytes(text.encode(encoding))
    return read_meter_log(folder / "log.csv", MeterOptions(**options))


def figures(log):
    return pytest.approx((log.series.total_j, log.series.covered_s), rel=1e-6)


@pytest.mark.parametrize("name", LOGS)
def test_the_same_data_gives_the_same_joules(tmp_path, name):
    assert figures(read(tmp_path, LOGS[name])) == (150, 10)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_in_any_encoding(tmp_path, encoding, line_end):
    text = "Zeit (s);Spannung (V);Strom (µA)\n" + commas(rows("{t};5.0;{ua}"))
    assert figures(read(tmp_path, text.replace("\n", line_end), encoding)) == (150, 10)


@pytest.mark.parametrize("flag", AMBIGUOUS)
def test_an_ambiguous_file_names_the_option_that_settles_it(tmp_path, flag):
    text, options = AMBIGUOUS[flag]
    with pytest.raises(MeterLogError, match=rf"log\.csv: .*{flag}"):
        read(tmp_path, text)
    assert figures(read(tmp_path, text, **options)) == (150, 10)


def test_a_smart_plugs_value_holds_until_it_changes_or_is_unavailable(tmp_path):
    changes = [(0, 10), (1, 20), (61, "unavailable"), (100, 30), (102, 0)]
    lines = [f"sensor.plug,{state},{(START + timedelta(seconds=at)).isoformat()}" for at, state in changes]
    text = "\n".join(["entity_id,state,last_changed", *lines, f"sensor.door,on,{START.isoformat()}"])
    with pytest.raises(MeterLogError, match="--select"):
        read(tmp_path, text)
    with pytest.raises(MeterLogError, match="--unit"):
        read(tmp_path, text, select="sensor.plug")
    log = read(tmp_path, text, select="sensor.plug", unit="W")
    assert (figures(log), log.gaps, log.epoch_s) == ((10 + 1200 + 60, 63), 1, START.timestamp())


def test_a_gap_is_left_out_unless_a_counter_spans_it(tmp_path):
    times = [*range(5), *range(60, 65)]
    power = "t (s),P (W)\n" + "".join(f"{t},10\n" for t in times)
    assert (figures(read(tmp_path, power)), read(tmp_path, power).gaps) == ((80, 8), 1)
    assert figures(read(tmp_path, power, max_gap_s=60)) == (640, 64)
    assert figures(read(tmp_path, "t (s),E (J)\n" + "".join(f"{t},{10 * t}\n" for t in times))) == (640, 64)
    assert figures(read(tmp_path, "t (s),E (J)\n" + "".join(f"{t},{10 * (t % 60)}\n" for t in times))) == (80, 8)


def test_energy_per_interval(tmp_path):
    text = "Date/time UTC,Active energy Wh (A),Returned energy Wh (A)\n"
    text += "".join(f"2026-03-14 10:0{minute},{wh},0\n" for minute, wh in enumerate([9, 1, 2, 1, 2, 1]))
    with pytest.raises(MeterLogError, match="--per-interval"):
        read(tmp_path, text)
    assert figures(read(tmp_path, text, per_interval=True)) == (7 * 3600, 300)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "no rows of numbers"),
        ("PK\x03\x04", "workbook"),
        ("time (s),power (W)\n0,1\n", "at least two rows"),
        (PLAIN.replace("5.0,15.0", "5.0,1x5"), "line 12: cannot read '1x5'"),
        (PLAIN.replace("5.0,15.0", "5.0,15 V"), "line 12: cannot read '15 V' as power"),
        (PLAIN.replace("(W)", "(dBm)"), "no unit that taktd knows"),
        (commas(PLAIN), "line 2 has 4 cells"),
        (PLAIN + rows("{t},{w}"), "at line 23 the time goes back by 10 s"),
        ("time (s),power (W)\n" + rows("{t},-{w}"), "wired backwards"),
    ],
)
def test_a_broken_log_is_refused_by_its_cause(tmp_path, text, phrase):
    with pytest.raises(MeterLogError, match=phrase):
        read(tmp_path, text)


@given(
    name=st.sampled_from(sorted(LOGS)),
    cut=st.tuples(st.integers(0, 400), st.integers(0, 30)),
    junk=st.text(',;"\n\t .-:e09aW[', max_size=6),
)
def test_any_damage_gives_a_figure_or_a_message(tmp_path_factory, name, cut, junk):
    text = LOGS[name][: cut[0]] + junk + LOGS[name][sum(cut) :]
    try:
        assert read(tmp_path_factory.getbasetemp(), text).series.total_j >= 0
    except MeterLogError as error:
        assert "log.csv: " in str(error)
