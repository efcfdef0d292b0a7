"""taktd replay"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from taktd.runtime.cli.options import (
    BackendName,
    BackendOption,
    BundleArgument,
    EmulateFlag,
    EncoderOption,
    ThreadsOption,
)
from taktd.runtime.cli.output import JsonFlag, figure, print_json, print_line, progress
from taktd.runtime.cli.verify import print_joints, print_made_up


def replay(
    recording: Annotated[
        Path, typer.Argument(metavar="RECORDING[:MODEL]", help="The folder of `taktd serve --record`, or one file.")
    ],
    bundle: BundleArgument,
    last: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only the newest requests.")] = None,
    encoder: EncoderOption = None,
    backend: BackendOption = BackendName.auto,
    threads: ThreadsOption = None,
    emulate: EmulateFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a flight recording through a policy, and show for each joint how far it is from what the robot was given."""
    from taktd.engines.backends.base import BackendOptions
    from taktd.engines.backends.placement import Choice, Placement
    from taktd.engines.kinds.policy.model import Policy
    from taktd.engines.kinds.policy.spec import PolicySpec
    from taktd.engines.kinds.registry import open_bundle
    from taktd.engines.progress import announced
    from taktd.engines.verify.loaded import load_bundle
    from taktd.engines.verify.recording.reader import read_recording
    from taktd.engines.verify.replay import Replay
    from taktd.engines.verify.replay import replay as run

    with progress() as announce:
        announce(f"Reading {recording}")
        damage: list[str] = []
        made_up: list[int] = []
        requests = read_recording(recording, damage.append, made_up.append)[-(last or 0) :]

        def replay_on(choice: Choice) -> tuple[Choice, Replay]:
            announce(f"Loading {bundle}")
            choice.bundle.spec_of(PolicySpec)
            model = load_bundle(
                choice.bundle, choice.backend, announce, [open_bundle(encoder)] if encoder else ()
            ).model
            assert isinstance(model, Policy)
            return choice, run(model, announced(requests, "Replaying", announce))

        choice, result = Placement([open_bundle(bundle)], BackendOptions(backend.value, threads, emulate)).run(
            replay_on
        )
    if as_json:
        left_out = {"damage": damage, "made_up_left_out": sum(made_up)}
        print_json(asdict(result) | choice.summary | {"fingerprint": choice.bundle.fingerprint} | left_out)
        return
    print_joints(result.joints, result.sigma_from, "difference")
    for origin in result.recorded_with:
        is_this = str(origin["fingerprint"]).startswith(choice.bundle.fingerprint[:8])
        which = "this bundle" if is_this else f"another bundle ({origin['fingerprint']})"
        print_line(
            f"Recorded: {origin['requests']} requests to {which}, as {origin['precision']}, {origin['backend']}."
        )
    print_made_up(sum(made_up))
    print_line(f"Replayed as {choice}.")
    print_line(f"{result.identical} of {result.requests} chunks are the same, bit for bit.")
    for problem in damage:
        print_line(f"Warning: {problem}")
    if result.worst_request:
        print_line(f"The largest difference is {figure(result.action_max_sigma)} σ, in {result.worst_request}.")
    if result.with_other_noise:
        print_line(f"{result.with_other_noise} had noise that does not fit this bundle, so they differ by chance too.")
