"""Each kind of request as steps on its model, ending in the body of the reply."""

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.errors import LatentError
from taktd.engines.kinds.policy.observation import RawObservation
from taktd.engines.kinds.segmentation.segmenter import FRAME, Segmenter, checked_frame
from taktd.engines.kinds.world.model import WorldModel
from taktd.engines.model import BackgroundModel, Model
from taktd.engines.stepping import Steps
from taktd.robots.results.masks import runs_of
from taktd.robots.wire import Message, shown
from taktd.runtime.scheduling.requests import Decode, Encode, Imagine, Predict, Segment, Task


def answering(model: Model | BackgroundModel, task: Task, observation: RawObservation) -> Steps[Message]:
    """The service has matched the task to the model's kind."""
    if isinstance(task, Predict):
        assert isinstance(model, Model)
        prediction = yield from model.policy.predicting(observation, task.noise, task.prefix, with_latents=False)
        outliers = [] if task.made_up else prediction.outliers
        # In the joints' order, so that the texts stay the same from one request to the next.
        warnings = prediction.warnings + [each.warning for each in sorted(outliers, key=lambda each: each.index)]
        return _reply({"warnings": warnings, "outliers": list(map(vars, outliers))}, actions=prediction.actions)
    assert isinstance(model, BackgroundModel)
    if isinstance(task, Segment):
        assert isinstance(model.engine, Segmenter)
        return (yield from _segmenting(model.engine, task, observation))
    assert isinstance(model.engine, WorldModel)
    return (yield from _with_latents(model.engine, task, observation))


def _segmenting(segmenter: Segmenter, task: Segment, observation: RawObservation) -> Steps[Message]:
    frame = checked_frame(observation[FRAME])
    found = yield from segmenter.segmenting(frame, task.prompts, task.candidates, runs_of)
    masks = [
        {"label": mask.label, "score": mask.score, "prompt": mask.prompt, "runs": len(mask.pixels)} for mask in found
    ]
    return _reply({"size": frame.shape[:2], "masks": masks}, runs=np.concatenate([mask.pixels for mask in found]))


def _with_latents(world: WorldModel, task: Encode | Imagine | Decode, observation: RawObservation) -> Steps[Message]:
    header: dict[str, object] = {"latent_space": (space := world.spec.latent.space)}
    if isinstance(task, Encode):
        return _reply(header, latent=(yield from world.encoding(observation)))
    if task.latent_space not in (None, space):
        raise LatentError(
            f"the latent is of the space {shown(task.latent_space)}, and this model's is {space!r}. Encode it here."
        )
    if isinstance(task, Decode):
        return _reply(header, frames=(yield from world.decoding(task.latents)))
    rollout = yield from world.imagining(observation if task.latent is None else task.latent, task.actions, task.frames)
    return _reply(header, **vars(rollout))


def _reply(header: dict[str, object], **arrays: Array | None) -> Message:
    reply = Message(dict(header))
    reply.header |= {name: None if array is None else reply.attach(name, array) for name, array in arrays.items()}
    return reply
