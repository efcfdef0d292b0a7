"""Helpers for ACT, Diffusion Policy and π, with LeRobot's answers (tools/references/make_test_families.py)."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file

from support import DATA, make_bundle, read_policy_case

FAMILIES = DATA / "families"
CHECKPOINTS = sorted(path.parent.name for path in FAMILIES.glob("*/cases"))
JOINTS = ["pan", "lift", "elbow", "flex", "roll", "grip"]


def copy_family(name, destination):
    shutil.copytree(FAMILIES / name, destination)
    if (shared := destination / "weights.txt").exists():
        shutil.copy(FAMILIES / shared.read_text() / "model.safetensors", destination)
    for path in destination.glob("*.json"):
        text = path.read_text()
        for field, value in (("tokenizer_name", "tokenizer"), ("base_model_name_or_path", name.removesuffix("_lora"))):
            text = text.replace(f'"{field}": "{value}"', f'"{field}": {json.dumps(str(FAMILIES / value))}')
        path.write_text(text)
    return destination


def make_family_bundle(folder, name, **options):
    source = copy_family(name, folder / "checkpoint")
    hints = {"optional_cameras": ["wrist"]} if name == "pi0_other" else {}
    known = {"joints": JOINTS, "fps": 30, "action_space": "absolute"}
    return make_bundle(source, cases=source / "cases", **known | hints | options).folder


def family_case(name, index=0):
    return read_policy_case(FAMILIES / name / f"cases/{index}.npz")


def statistic(name, key):
    return load_file(next((FAMILIES / name).glob("*preprocessor*.safetensors")))[key]


def assert_lerobots(actions, name, index=0):
    expected = family_case(name, index).answers["action"]
    assert actions.shape == expected.shape
    assert (np.abs(actions - expected) <= 1e-3 * statistic(name, "action.std")).all()
