"""Checkpoints as other releases of LeRobot saved them, with their answers (tools/references/make_test_releases.py)."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file

from support import DATA, copy_checkpoint, edited_tensors, read_policy_case
from support.family import copy_family

RECORDS = {
    (path.stem, name): record
    for path in sorted((DATA / "releases").glob("*.json"))
    for name, record in json.loads(path.read_text()).items()
}


def copy_release(version, name, destination, *, trained=True):
    """With `trained`, it has the fields of train_config.json that `lerobot-train` of that release writes."""
    record = RECORDS[version, name]
    group, base = record["base"].split("/")
    (copy_family if group == "families" else copy_checkpoint)(base, destination)
    tokenizer = DATA / ("families/tokenizer" if group == "families" else "lerobot/backbone")
    for file, document in record["files"].items():
        (destination / file).parent.mkdir(exist_ok=True)
        if file == "tokenizer/tokenizer.json":
            document = document | {"model": json.loads((tokenizer / "tokenizer.json").read_text())["model"]}
        text = json.dumps(document).replace('"backbone"', json.dumps(str(tokenizer)))
        if "artifacts" not in text:
            text = text.replace('"tokenizer"', json.dumps(str(tokenizer)))
        (destination / file).write_text(text)
        for saved_as in (step["state_file"] for step in document.get("steps", ()) if "state_file" in step):
            shutil.move(next(destination.glob(f"{file.removesuffix('.json')}_step_*")), destination / saved_as)
    with edited_tensors(destination / "model.safetensors") as tensors:
        _as_saved(tensors, name, record)
    if trained:
        added = {"tolerance_s": "0.4.3", "cudnn_deterministic": "0.5.0", "env_eval_freq": "0.6.0"}
        fields = ["batch_size", "num_workers", "save_freq", *(key for key in added if added[key] <= version)]
        (destination / "train_config.json").write_text(json.dumps(dict.fromkeys(fields, 1)))
    return destination


def _as_saved(tensors, name, record):
    for key in list(tensors):
        if name == "smolvla":
            tensors[key] = tensors[key].astype(np.float32)
        elif record["stores_table_once"] and "embed_tokens" in key:
            tensors["model.paligemma_with_expert.paligemma.lm_head.weight"] = tensors.pop(key)
        elif name == "act_without_state" and "robot_state" in key:
            del tensors[key]
        elif name == "act_without_state" and "1d_feature_pos_embed" in key:
            tensors[key] = tensors[key][:1].copy()


def release_cases(version, name):
    """Each case of the base, with that release's actions."""
    record = RECORDS[version, name]
    cases = map(read_policy_case, sorted((DATA / record["base"]).glob("cases/*.npz")))
    return list(zip(cases, np.array(record["actions"]), strict=True))


def error_sigma(policy, version, name):
    """The largest difference from that release's actions."""
    sigma = load_file(next((DATA / RECORDS[version, name]["base"]).glob("*preprocessor*.safetensors")))["action.std"]
    return max(
        (np.abs(policy.predict(case.inputs, case.arguments.get("noise")).actions - actions) / sigma).max()
        for case, actions in release_cases(version, name)
    )
