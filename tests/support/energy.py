"""Sysfs trees modelled on real machines. Each function takes the folder that stands for / and returns its sys."""

NVPMODEL = "< POWER_MODEL ID=0 NAME=MAXN >\n< POWER_MODEL ID=2 NAME=MODE_30W >\n< PM_CONFIG DEFAULT=0 >\n"


def write(folder, **files):
    """Each file appears whole, as the kernel's do."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / ".new").write_text(f"{content}\n")
        (folder / ".new").replace(folder / name)
    return folder


def ina3221(sysfs, address, rails, number=1):
    """`rails` maps labels to millivolts and milliamps."""
    files = {"in4_input": 40, "in7_label": "sum of shunt voltages", "in7_input": 900, "curr4_input": 9000}
    for channel, (label, (millivolts, milliamps)) in enumerate(rails.items(), 1):
        files |= {f"in{channel}_input": millivolts, f"curr{channel}_input": milliamps, f"in{channel}_label": label}
    return write(sysfs / f"bus/i2c/devices/{address}/hwmon/hwmon{number}", **files, name="ina3221")


def orin_nano(root):
    chip = ina3221(
        root / "sys", "1-0040", {"VDD_IN": (5000, 2000), "VDD_CPU_GPU_CV": (5000, 800), "VDD_SOC": (5000, 300)}
    )
    write(root / "sys/class/hwmon")
    (root / "sys/class/hwmon/hwmon1").symlink_to(chip)
    for number, (name, millidegrees) in enumerate(
        [("CPU-therm", 48_500), ("gpu-thermal", 51_000), ("cv0-thermal", -256_000)]
    ):
        write(root / f"sys/devices/virtual/thermal/thermal_zone{number}", type=name, temp=millidegrees)
    write(root / "sys/class/devfreq/17000000.gpu", cur_freq=1_300_500_000, max_freq=1_300_500_000)
    write(root / "etc", **{"nvpmodel.conf": NVPMODEL, "machine-id": "a" * 32})
    return root / "sys"


def agx_orin(root):
    ina3221(
        root / "sys",
        "1-0040",
        {"VDD_GPU_SOC": (20_000, 600), "VDD_CPU_CV": (20_000, 200), "VIN_SYS_5V0": (5000, 1100)},
        3,
    )
    ina3221(root / "sys", "1-0041", {"NC": (0, 0), "VDDQ_VDD2_1V8AO": (5000, 400)}, 4)
    return root / "sys"


def thor_module(root):
    ina3221(
        root / "sys",
        "2-0040",
        {"VDD_GPU": (12_000, 2500), "VDD_CPU_SOC_MSS": (12_000, 1000), "VIN_SYS_5V0": (5000, 1600)},
    )
    return root / "sys"


def thor(root):
    write(
        root / "sys/bus/i2c/devices/2-0044/hwmon/hwmon5",
        label="VIN",
        power1_input=58_250_000,
        in1_input=28_000,
        name="ina238",
    )
    # A USB-PD contract, which is no reading.
    write(root / "sys/class/hwmon/hwmon7", name="ucsi_source_psy", in0_input=28_000, curr1_input=5000)
    return thor_module(root)


def gb10(root):
    watts = {"sys_total": 61, "dc_input": 64, "soc_pkg": 45, "cpu_gpu": 40, "gpu": 30, "pl1": 140, "syspl1": 230}
    files = {"energy1_label": "pkg", "energy1_input": 10**9, "energy2_label": "gpu", "energy2_input": 10**9}
    for number, (label, value) in enumerate(watts.items(), 1):
        files |= {f"power{number}_label": label, f"power{number}_input": value * 10**6}
    write(root / "sys/class/hwmon/hwmon2", **files, name="spbm")
    return root / "sys"


RAPL_RANGE_UJ = 262_143_328_850
RAPL_ZONES = {
    "intel-rapl:0": "package-0",
    "intel-rapl:0:0": "core",
    "intel-rapl:0:1": "dram",
    "intel-rapl:1": "package-1",
    "intel-rapl:2": "psys",
    "intel-rapl-mmio:0": "package-0",
}


def x86(root, joules=None):
    for zone, name in RAPL_ZONES.items():
        # A joule before the counter wraps.
        energy_uj = (RAPL_RANGE_UJ + 10**6 * ((joules or {}).get(name, 0) - 1)) % RAPL_RANGE_UJ
        write(root / "sys/class/powercap" / zone, name=name, energy_uj=energy_uj, max_energy_range_uj=RAPL_RANGE_UJ)
    return root / "sys"
