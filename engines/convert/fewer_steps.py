"""A flow policy that takes fewer, longer solver steps than its checkpoint asks for."""

from collections.abc import Sequence
from pathlib import Path

from taktd.engines.bundle.manifest import Stage
from taktd.engines.bundle.schema import Spec
from taktd.engines.errors import CheckpointError
from taktd.engines.graph.builder import Graph, ints
from taktd.engines.kinds.policy.spec import PolicySpec


def with_fewer_steps(spec: Spec, steps: int | None, *, is_imported: bool = False) -> Spec:
    """The graphs hold a table row for each of the checkpoint's steps, so `steps` must divide their number."""
    if steps is None:
        return spec
    if not isinstance(spec, PolicySpec):
        raise CheckpointError("--solver-steps applies only to a policy. Leave it out.")
    if is_imported:
        raise CheckpointError("--solver-steps: an imported policy's steps are set in its manifest. Leave it out.")
    if steps == (solver := spec.solver).steps:
        return spec
    if solver.trained_steps:
        raise CheckpointError("--solver-steps: this bundle takes fewer steps already. Convert its checkpoint instead.")
    if solver.method != "flow":
        raise CheckpointError(
            "--solver-steps is for flow policies. For diffusion, set num_inference_steps in config.json."
        )
    if steps < 1 or solver.steps % steps:
        divisors = ", ".join(str(count) for count in range(1, solver.steps + 1) if solver.steps % count == 0)
        raise CheckpointError(f"--solver-steps: expected a divisor of the policy's own count ({divisors}); got {steps}")
    changes = {"steps": steps, "trained_steps": solver.steps, "step_size": solver.step_size * (solver.steps // steps)}
    return spec.model_copy(update={"solver": solver.model_copy(update=changes)})


def take_fewer_steps(stages: Sequence[Stage], folder: Path, spec: Spec) -> None:
    """Make the saved graphs skip the rows in between. `spec` is from `with_fewer_steps`."""
    assert isinstance(spec, PolicySpec) and spec.solver.trained_steps
    for stage in (stage for stage in stages if stage.role == "step"):
        graph = Graph.load(folder / stage.file)
        for step in (value for value in graph.ir.inputs if value.name == "step"):
            uses, row = list(step.uses()), graph.op("Mul", step, ints(spec.solver.trained_steps // spec.solver.steps))
            for node, index in uses:
                node.replace_input_with(index, row)
        graph.tidy()
        graph.save_without_weights(folder / stage.file)
