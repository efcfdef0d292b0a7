"""The requests in a recording. Their images are read only when they are needed."""

import io
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from foxglove_schemas_protobuf.CompressedImage_pb2 import CompressedImage
from foxglove_schemas_protobuf.RawImage_pb2 import RawImage
from google.protobuf.message import DecodeError
from mcap.records import Channel, McapRecord, Message, Metadata, Schema
from PIL import Image

from taktd.engines.arrays import Array, Floats
from taktd.engines.errors import CaseError, listing
from taktd.engines.kinds.policy.solver import Prefix
from taktd.engines.verify.recording.container import (
    MAGIC,
    ends_after,
    is_chunk,
    is_whole,
    records_at,
    spans,
    summary_of,
)
from taktd.engines.verify.recording.messages import FORMAT_VERSION, METADATA_NAME, SUFFIX, RecordedRequest, matrix_of

_log = logging.getLogger("taktd")

_Span = tuple[int, int]
OnMadeUp = Callable[[int], object]
"""It is told how many made-up requests were left out, if any were."""


@dataclass(frozen=True)
class _Place:
    span: _Span
    index: int
    schema: str


@dataclass(frozen=True)
class Replayable:
    """A recorded request with its images and arrays read."""

    request: RecordedRequest
    observation: dict[str, Array | str]
    noise: Array | None
    prefix: Prefix | None
    actions: Floats


@dataclass(frozen=True)
class Recorded:
    """A request that was answered."""

    path: Path
    sequence: int
    model: str
    fingerprint: str
    precision: str
    made_up: bool
    place: _Place
    images: dict[str, _Place]
    """By topic."""

    def __str__(self) -> str:
        return f"{self.path}, request {self.sequence}"

    def load(self) -> Replayable:
        try:
            with self.path.open("rb") as file:
                places = (self.place, *self.images.values())
                records = {span: records_at(file, span) for span in {place.span for place in places}}
            request = RecordedRequest.model_validate_json(_data(records, self.place))
            observation: dict[str, Array | str] = {}
            for entry in request.observation:
                if entry.topic is not None:
                    place = self.images[entry.topic]
                    frame = _frame(place.schema, _data(records, place))
                    observation[entry.name] = frame.reshape(entry.ticks, -1, *frame.shape[1:]) if entry.ticks else frame
                elif entry.array is not None or entry.text is not None:
                    observation[entry.name] = entry.array.array() if entry.array else str(entry.text)
            prefix = Prefix(matrix_of(request.prefix), max(request.delay_rows or 0, 0)) if request.prefix else None
            noise = request.noise.array() if request.noise else None
            return Replayable(request, observation, noise, prefix, matrix_of(request.actions or []))
        except FileNotFoundError as cause:
            raise CaseError(f"{self.path} is gone. A running daemon deletes its oldest files: use a copy.") from cause
        except (OSError, ValueError, TypeError, LookupError, DecodeError, Image.DecompressionBombError) as cause:
            raise CaseError(f"{self} is damaged: {cause}") from cause


def natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def recording_files(source: Path) -> tuple[list[Path], str | None]:
    """Of a file or a folder, which may have :MODEL after it. No files if it is no recording."""
    model = None
    try:
        while not source.exists() and ":" in str(source):  # The name may hold a colon too.
            path, _, last = str(source).rpartition(":")
            source, model = Path(path), last if model is None else f"{last}:{model}"
        paths = list(source.iterdir()) if source.is_dir() else [source] * source.is_file()
    except OSError as cause:
        raise CaseError(f"cannot read {source}: {cause.strerror}") from cause
    files = (path for path in paths if path.suffix.lower() == SUFFIX and not path.name.startswith("."))
    return sorted(files, key=natural_order), model


def made_up_note(count: int, recording: str = "the recording") -> str:
    return f"Left out {count} made-up request{'s' * (count != 1)} (timing probes and benchmarks) of {recording}."


def read_recording(
    source: Path, on_damage: Callable[[str], object] = _log.warning, on_made_up: OnMadeUp | None = None
) -> list[Recorded]:
    """The robots' own requests that one policy answered, the oldest first.

    `on_damage` is told of each part that is passed over.
    """
    files, model = recording_files(source)
    if not files:
        raise CaseError(f"{source} is no recording: expected a {SUFFIX} file, or the folder of `taktd serve --record`.")
    requests = [recorded for path in files for recorded in _requests_in(path, on_damage)]
    models = list(dict.fromkeys(recorded.model for recorded in requests))
    if not requests:
        raise CaseError(f"{source} holds no request that a policy answered.")
    if model is not None and model not in models:
        raise CaseError(f"{source}: the recording has no requests to {model!r}, only to {listing(models)}.")
    requests = [recorded for recorded in requests if model in (None, recorded.model)]
    if not (own := [recorded for recorded in requests if not recorded.made_up]):
        raise CaseError(
            f"{source} holds only made-up requests, from timing probes and benchmarks ({len(requests)} in all). "
            "Record while a robot runs the policy."
        )
    if len(models := list(dict.fromkeys(recorded.model for recorded in own))) > 1:
        raise CaseError(f"{source} holds requests to {listing(models)}. Choose one, as in {source}:{models[0]}")
    if on_made_up and len(own) < len(requests):
        on_made_up(len(requests) - len(own))
    return own


def _requests_in(path: Path, on_damage: Callable[[str], object]) -> Iterator[Recorded]:
    schemas: dict[int, str] = {}
    channels: dict[int, Channel] = {}
    images: dict[tuple[str, int], _Place] = {}
    for span, index, record in _records_in(path, on_damage):
        if isinstance(record, Metadata) and record.name == METADATA_NAME:
            if (version := record.metadata.get("format_version")) != str(FORMAT_VERSION):
                raise CaseError(
                    f"{path} has format version {version}; this taktd reads {FORMAT_VERSION}. Upgrade taktd."
                )
        elif isinstance(record, Schema):
            schemas[record.id] = record.name
        elif isinstance(record, Channel):
            channels[record.id] = record
        elif isinstance(record, Message) and (channel := channels.get(record.channel_id)):
            place = _Place(span, index, schemas.get(channel.schema_id, ""))
            if place.schema != RecordedRequest.schema_name:
                images[channel.topic, record.sequence] = place
                continue
            try:
                request = RecordedRequest.model_validate_json(record.data)
                own = {each.topic: images[each.topic, record.sequence] for each in request.observation if each.topic}
            except (ValueError, KeyError):
                on_damage(f"{path}: skipped request {record.sequence}, which is not whole")
                continue
            if request.actions:
                origin = request.model, request.fingerprint, request.precision
                yield Recorded(path, record.sequence, *origin, request.made_up, place, own)


def _records_in(path: Path, on_damage: Callable[[str], object]) -> Iterator[tuple[_Span, int, McapRecord]]:
    try:
        with path.open("rb") as file:
            # A loss of power may leave a file that has nothing in it yet.
            if not MAGIC.startswith(file.read(len(MAGIC)).rstrip(b"\0")):
                raise CaseError(f"{path} is not an MCAP file.")
            found, summary = list(spans(file)), summary_of(file)
            if summary:
                yield from (((0, 0), 0, record) for record in (*summary.schemas.values(), *summary.channels.values()))
            if is_whole(file) and not ends_after(file, end := sum(found[-1]) if found else len(MAGIC)):
                if summary and summary.chunk_indexes:
                    indexed = [(chunk.chunk_start_offset, chunk.chunk_length) for chunk in summary.chunk_indexes]
                    found = [span for span in found if sum(span) <= indexed[0][0]] + indexed
                else:
                    on_damage(f"{path}: it is damaged near byte {end}, and nothing after that can be read")
            for chunk in summary.chunk_indexes if summary else ():
                if not is_chunk(file, offset := chunk.chunk_start_offset):
                    on_damage(f"{path}: skipped a damaged part at byte {offset}: the index has a chunk there")
                    found = [span for span in found if span[0] != offset]
            for span in found:
                try:
                    records = records_at(file, span)
                except ValueError as error:
                    on_damage(f"{path}: skipped a damaged part at byte {span[0]}: {error}")
                    continue
                yield from ((span, index, record) for index, record in enumerate(records))
    except OSError as cause:
        raise CaseError(f"cannot read {path}: {cause.strerror}") from cause


def _data(records: dict[_Span, list[McapRecord]], place: _Place) -> bytes:
    if not isinstance(message := records[place.span][place.index], Message):
        raise ValueError("the file has changed since it was first read")
    return message.data


def _frame(schema: str, data: bytes) -> Array:
    if schema == CompressedImage.DESCRIPTOR.full_name:
        with Image.open(io.BytesIO(CompressedImage.FromString(data).data), formats=["JPEG"]) as picture:
            return np.asarray(picture.convert("RGB"))
    image = RawImage.FromString(data)
    return np.frombuffer(image.data, np.uint8).reshape(image.height, image.width, 3)
