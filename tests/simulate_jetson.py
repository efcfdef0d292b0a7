"""Writes files that imitate an AGX Orin's sensors, and prints the folder to give as --sysfs-root.

python tests/simulate_jetson.py NEW_FOLDER
"""

import argparse
from pathlib import Path

from support.energy import agx_orin, orin_nano


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder.resolve()
    if (root / "sys").exists():
        parser.error(f"{root / 'sys'} exists already")
    # The Nano's tree supplies the thermal zones and clocks. Without a name, its power monitor is not found.
    (orin_nano(root) / "bus/i2c/devices/1-0040/hwmon/hwmon1/name").unlink()
    print(agx_orin(root))


if __name__ == "__main__":
    main()
