"""One recording in every spelling: 5 V, and a current that climbs from 2 A to 4 A in 10 s. That is 150 J."""

import random
import tracemalloc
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
    "a spreadsheet's error": PLAIN.replace("5.0,15.0", "5.0,#DIV/0!"),
    "a clock that steps back": PLAIN.replace("4.5,14.5\n5.0,15.0", "5.0,15.0\n4.5,14.5"),
}
# With the message that names the option, and the option that settles it.
AMBIGUOUS = {
    "--supply-volts": ("Timestamp(ms),Current(uA),D0-D7\n" + rows("{ms},{ua},00000000"), {"supply_volts": 5}),
    "--power": ("time (s),in (W),out (W)\n" + rows("{t},{w},1"), {"power": "in"}),
    "--unit": ("time (s),energy\n" + rows("{t},{j}"), {"unit": "J"}),
    "--time-unit": ("timestamp,power (W)\n" + rows("{ms},{w}"), {"time_unit": "ms"}),
    "--unit mW": ("Timestamp, System_Power_Inst\n" + rows("{at:%Y-%m-%d %X}, {mw}", 1), {"unit": "mW"}),
    "--unit kW": ("time,power\n" + rows("{t},0.0{mw}"), {"unit": "kW"}),
    "--unit mA": ("time,voltage,current\n" + rows("{t},5,{a}e3"), {"unit": "mA"}),
    "--volts-unit mV": ("time,voltage,current (A)\n" + rows("{t},5000,{a}"), {"volts_unit": "mV"}),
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


UTFS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
CODE_PAGES = ["cp1252", "cp1250", "cp1251", "cp850", "mac_roman", "cp932", "gbk", "cp949"]


@pytest.mark.parametrize("encoding", UTFS + CODE_PAGES)
def test_no_title_length_or_ending_makes_a_log_lose_its_micro(tmp_path, encoding):
    rng, micro = random.Random(0), "µ" if "µ".encode(encoding, "ignore") else "μ"
    for _ in range(25):
        title = rng.choice(["", "# Meßgerät, 25 °C\n", "-" * 60 + "\n", "\x1b[2J\n", "# Журнал\n", "# 功率\n"])
        name, unit = rng.choice([(f"I ({micro}A)", ""), (f"current_{micro}A", ""), ("current", f" {micro}A")])
        text = f"{title}t (s);U (V);{name}\n" + rows("{t};5;{ua}" + unit, rng.choice([10, 1, 0.1]))
        ending = rng.choice([b"", bytes(512), "#".encode(encoding)[-4:] + b"\xff"])
        (tmp_path / "log.csv").write_bytes(text.encode(encoding, "ignore") + ending)
        assert figures(read_meter_log(tmp_path / "log.csv")) == (150, 10)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_column_keeps_its_accents(tmp_path, encoding):
    log = read(tmp_path, "Durée (s);Gerät (W);Lüfter (W)\n" + rows("{t};{w};1"), encoding, power="Gerät")
    assert (figures(log), log.read_as) == ((150, 10), "Gerät (W) over Durée (s)")


@pytest.mark.parametrize("flag", AMBIGUOUS)
def test_an_ambiguous_file_names_the_option_that_settles_it(tmp_path, flag):
    text, options = AMBIGUOUS[flag]
    with pytest.raises(MeterLogError, match=rf"log\.csv: .*{flag}"):
        read(tmp_path, text)
    assert figures(read(tmp_path, text, **options)) == (150, 10)


@pytest.mark.parametrize("watts", [0, 2.5, 45, 950])
def test_a_bare_power_that_a_computer_can_draw_is_taken_as_watts_despite_a_spike(tmp_path, watts):
    log = read(tmp_path, "time,power\n" + "".join(f"{t},{4300 if t == 50 else watts}\n" for t in range(101)))
    assert (figures(log), log.warnings) == ((99 * watts + 4300, 100), [])


def test_a_named_unit_is_believed_with_a_warning(tmp_path):
    log = read(tmp_path, "time,power (W)\n0,4300\n1,4300\n")
    assert figures(log) == (4300, 1)
    assert "4,300 W is more than a computer draws" in log.warnings[0]


RAM = "RAM 900/3964MB (lfb 300x4MB) SWAP 0/1982MB (cached 0MB) CPU [5%@102,off] GR3D_FREQ 0%@76 GPU@28C "
# The rails as each module's tegrastats spells them in public logs, and the watts of its input, or of all its supplies.
JETSONS = {
    "TX1": ("VDD_IN 2532/2698 VDD_CPU 76/178 VDD_GPU 19/19", 2.532),
    "TX2": ("VDD_SYS_GPU 194/1 VDD_SYS_SOC 389/1 VDD_4V0_WIFI 0/0 VDD_IN 2144/1 VDD_SYS_DDR 288/1", 2.144),
    "Nano": ("IRAM 0/252kB(lfb 252kB) POM_5V_IN 2000/1900 POM_5V_GPU 100/100 POM_5V_CPU 400/400", 2),
    "Xavier NX": ("VDD_IN 3757/1 VDD_CPU_GPU_CV 449/1 VDD_SOC 1061/1", 3.757),
    "AGX Xavier": ("GPU 0/9 CPU 155/9 SOC 931/9 CV 0/9 VDDRQ 155/9 SYS5V 1555/9", 2.796),
    "AGX Xavier in mW": ("GPU 1mW/9mW CPU 20mW/9mW SOC 300mW/9mW CV 4mW/9mW VDDRQ 50mW/9mW SYS5V 2000mW/9mW", 2.375),
    "Orin Nano": ("VDD_IN 4300mW/1mW VDD_CPU_GPU_CV 500mW/1mW VDD_SOC 1400mW/1mW", 4.3),
    "AGX Orin": (
        "VDD_GPU_SOC 3200mW/1mW VDD_CPU_CV 800mW/1mW VIN_SYS_5V0 4000mW/1mW NC 0mW/0mW VDDQ_VDD2_1V8AO 700mW/1mW",
        8,
    ),
    "Thor": ("VDD_GPU 1962mW/1mW VDD_CPU_SOC_MSS 5887mW/1mW VIN_SYS_5V0 5635mW/1mW VIN 19780mW/1mW", 19.78),
    "Thor with three figures": ("VDD_GPU 2761mW/1mW/2mW VIN_SYS_5V0 5671mW/1mW/2mW VIN 20280mW/1mW/2mW", 20.28),
    "Thor with one": ("VDD_GPU 5517mW VDD_CPU_SOC_MSS 7484mW VIN_SYS_5V0 6309mW VIN 28548mW", 28.548),
}


@pytest.mark.parametrize("module", JETSONS)
def test_tegrastats_of_each_jetson_gives_its_total(tmp_path, module):
    rails, watts = JETSONS[module]
    assert figures(read(tmp_path, f"{RAM}{rails}\n" * 11, interval_s=1)) == (10 * watts, 10)
    cut_at_both_ends = rails[-20:] + "\n" + rows("{at:%m-%d-%Y %X} " + RAM + rails, 1) + RAM
    assert figures(read(tmp_path, cut_at_both_ends)) == (10 * watts, 10)


def test_a_log_of_many_batches_takes_a_few_times_its_size(tmp_path):
    lines = [f"{t},{10 + t % 2}" for t in range(400_001)]
    lines[200_000] = '# a note\r\n"200000","10 W"'
    (path := tmp_path / "log.csv").write_text("time (s),power (W)\r\n" + "\r\n".join(lines) + "\r\n40" + "\0" * 2**20)
    tracemalloc.start()
    try:
        log, peak_bytes = read_meter_log(path), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (figures(log), log.rows) == ((10.5 * 400_000, 400_000), 400_001)
    assert peak_bytes < 50e6


def test_a_long_log_keeps_its_line_numbers_its_device_and_its_days(tmp_path):
    stamps = [START + timedelta(seconds=2 * t) for t in range(50_001)]
    for layout in ("%X", "%m/%d/%Y %I:%M:%S %p"):
        text = "time,index,power (W)\n" + "".join(f"{at:{layout}},0,99\n{at:{layout}},1,10\n" for at in stamps)
        assert figures(read(tmp_path, text, select="1")) == (1e6, 1e5)
    with pytest.raises(MeterLogError, match="line 100003: cannot read '1x'"):
        read(tmp_path, text.removesuffix("0\n") + "x\n", select="1")


def test_a_log_that_would_not_fit_into_memory_is_refused(tmp_path):
    with pytest.raises(MeterLogError, match=r"over 8,000,000 rows\. Downsample"):
        read(tmp_path, "power (W)\n" + "1\n" * 8_000_001, interval_s=1)
    with pytest.raises(MeterLogError, match="line 23 has over 65,536 characters"):
        read(tmp_path, PLAIN + "1," * 40_000)
    with pytest.raises(MeterLogError, match="far shorter than its 1002 columns"):
        read(tmp_path, "t (s),P (W)" + ",x" * 1000 + "\n" + "1,2\n" * 100_000)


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
        (f"{RAM}\n" * 3, "no power rails.*sudo tegrastats"),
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
