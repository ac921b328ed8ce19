"""Decoding a video with PyAV past any damage, and counting the frames that are lost.

FFmpeg reports only some damage as an error. The rest shows as a packet that produces no frame, as bytes
that the demuxer skips, or as a stream that ends before its declared duration. A gap between timestamps
is no evidence by itself, because the frame rate may be variable.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from kerbsight.utils.arrays import Array
from kerbsight.utils.concurrency import get_available_cpu_count
from kerbsight.utils.errors import FileError
from kerbsight.utils.image_io import check_pixel_limit

DEFAULT_FRAME_RATE = 25
ASSUMED_DURATION_SECONDS = 60
"""Used to estimate the frame count of a stream that declares no duration."""
MAX_DECODER_THREADS = 16
MAX_REORDERED_FRAMES = 16
KEYFRAME_PROBE_PACKETS = 1000
MAX_PACKET_GAP_BYTES = {"matroska,webm": 256, "flv": 256, "mpegts": 2048, "mpeg": 4096, "asf": 8192}
"""Keyed by demuxer. A larger gap between packets suggests that it skipped damaged data to resynchronize."""
PACKET_OVERHEAD_FACTOR = 1.1
DURATION_TOLERANCE_SECONDS = 0.25
"""Containers round their duration, and may omit that of the last packet."""


class VideoDecoder:
    """Timestamps are in units of the stream's time base."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            # An absolute path cannot be mistaken for a network address.
            self._container = av.open(path.resolve())
        except av.FFmpegError as error:
            raise FileError(path, None, f"not a readable video: {error.strerror}") from error
        streams = self._container.streams.video
        if not streams or streams[0].codec_context is None:
            raise FileError(path, None, "not a readable video: no video stream with a supported codec")
        self._stream = stream = streams[0]
        self._codec = codec = stream.codec_context
        check_pixel_limit(path, codec.width, codec.height)
        codec.thread_type, codec.thread_count = "AUTO", min(get_available_cpu_count(), MAX_DECODER_THREADS)
        self._reformatter = VideoReformatter()
        self._format = self._container.format.name
        self.frame_rate = float(stream.average_rate or stream.guessed_rate or DEFAULT_FRAME_RATE)
        self._time_base = stream.time_base or 1
        self._frame_interval = 1 / (self.frame_rate * self._time_base)
        self._declared_seconds = (self._container.duration or 0) / av.time_base
        seconds = self._declared_seconds or ASSUMED_DURATION_SECONDS
        self.estimated_frame_count = stream.frames or round(seconds * self.frame_rate)
        self.is_damaged = False
        self.lost_frame_count = 0
        self.corrupt_frame_count = 0
        """The number of frames that were decoded with concealed errors."""
        self._pending_timestamps: list[float] = []
        """A min-heap of the packets that have not produced a frame yet."""
        self._suspect_until = -math.inf
        """Up to this timestamp, a gap between frames counts as lost frames."""

    def decode_frames(self) -> Iterator[tuple[int, float, av.VideoFrame]]:
        """Yield index, seconds and frame. The indices of lost frames are skipped."""
        index, previous_timestamp, start_timestamp = -1, None, self._stream.start_time or 0
        with self._container:
            for frame in self._decode_packets():
                timestamp, dropped_count = self._match_packet(frame)
                if frame.is_corrupt:
                    self.corrupt_frame_count += 1
                    self.is_damaged = True
                    self._suspect_gaps_near(timestamp)
                if previous_timestamp is None:
                    # An intact stream may begin with packets that depend on frames before its start.
                    lost_count = dropped_count if self.is_damaged else 0
                else:
                    lost_count = self._count_lost_frames(frame, previous_timestamp, timestamp, dropped_count)
                self._record_loss(lost_count)
                index += 1 + lost_count
                # After damage a decoder can return a frame out of order, which must not open a second gap.
                if previous_timestamp is not None and timestamp <= previous_timestamp:
                    previous_timestamp += self._frame_interval
                else:
                    previous_timestamp = timestamp
                yield index, float((timestamp - start_timestamp) * self._time_base), frame
        if index < 0:
            raise FileError(self._path, None, "no frame of this video can be decoded")
        if self.is_damaged or not frame.interlaced_frame:
            self._record_loss(len(self._pending_timestamps))

    def decode_reference_frames(self, max_keyframe_seconds: float) -> Iterator[tuple[float, av.VideoFrame]]:
        """Yield seconds and frame, for only the keyframes if they are at most `max_keyframe_seconds` apart.

        Damage within the skipped frames goes undetected, and only truncation counts as lost frames.
        """
        start_timestamp, seconds = self._stream.start_time, None
        if start_timestamp is None or self._format == "avi":  # timestamps must be inferred from every frame
            yield from ((seconds, frame) for _, seconds, frame in self.decode_frames())
            return
        with self._container:
            use_keyframes = self._estimate_keyframe_seconds() <= max_keyframe_seconds
            self._codec.skip_frame = "NONKEY" if use_keyframes else "NONREF"
            for frame in self._decode_packets():
                self._pending_timestamps.clear()
                if frame.is_corrupt:
                    self.corrupt_frame_count += 1
                    self.is_damaged = True
                if frame.pts is not None:
                    seconds = float((frame.pts - start_timestamp) * self._time_base)
                    yield seconds, frame
        if seconds is None:
            raise FileError(self._path, None, "no frame of this video can be decoded")

    def _estimate_keyframe_seconds(self) -> float:
        """Return the mean interval between the first keyframes."""
        with suppress(av.FFmpegError), av.open(self._path.resolve()) as container:
            packets = itertools.islice(container.demux(video=0), KEYFRAME_PROBE_PACKETS)
            if any(flags := [packet.is_keyframe for packet in packets]):
                return len(flags) / sum(flags) / self.frame_rate
        return math.inf

    def convert_frame(self, frame: av.VideoFrame) -> Array:
        """Return BGR pixels, rotated as the display matrix specifies."""
        check_pixel_limit(self._path, frame.width, frame.height)
        pixels = self._reformatter.reformat(frame, format="bgr24", threads=1).to_ndarray()
        return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))

    def _record_loss(self, frame_count: int) -> None:
        if frame_count > 0:
            self.lost_frame_count += frame_count
            self.is_damaged = True

    def _suspect_gaps_near(self, timestamp: float) -> None:
        self._suspect_until = timestamp + MAX_REORDERED_FRAMES * self._frame_interval

    def _match_packet(self, frame: av.VideoFrame) -> tuple[float, int]:
        """Return the frame's timestamp, and the number of earlier packets that produced no frame."""
        pending = self._pending_timestamps
        # AVI stores no presentation timestamps, so those of reordered frames are invalid.
        if frame.pts is None or (self._format == "avi" and self._codec.has_b_frames):
            return (heapq.heappop(pending) if pending else frame.pts or 0), 0
        dropped_count = 0
        while pending and pending[0] <= frame.pts:
            if heapq.heappop(pending) < frame.pts:
                dropped_count += 1
        return frame.pts, dropped_count

    def _count_lost_frames(
        self, frame: av.VideoFrame, previous_timestamp: float, timestamp: float, dropped_count: int
    ) -> int:
        gap_count = max(0, round((timestamp - previous_timestamp) / self._frame_interval) - 1)
        # An interlaced field, or a hidden reference frame, is a packet that produces no frame.
        if dropped_count and (self.is_damaged or (gap_count and not frame.interlaced_frame)):
            if self._format not in MAX_PACKET_GAP_BYTES and self._format != "avi":
                return dropped_count  # exact, since this demuxer delivers every packet
            self._suspect_gaps_near(timestamp)
        return gap_count if previous_timestamp <= self._suspect_until else 0

    def _decode_packets(self) -> Iterator[av.VideoFrame]:
        corrupt_packet = None
        for packet in self._read_packets():
            # An error while flushing discards all buffered frames, so a truncated last packet is withheld.
            if corrupt_packet is not None:
                yield from self._decode_packet(corrupt_packet)
            corrupt_packet = packet if packet.is_corrupt else None
            if corrupt_packet is None:
                yield from self._decode_packet(packet)
        yield from self._decode_packet(None)

    def _decode_packet(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        try:
            return self._codec.decode(packet)
        except av.FFmpegError:
            self.is_damaged = True
            return []

    def _read_packets(self) -> Iterator[av.Packet]:
        """Yield the video packets, and record the frames that are missing after the last one."""
        stream, max_gap_bytes = self._stream, MAX_PACKET_GAP_BYTES.get(self._format, math.inf)
        # After damage, the AVI demuxer numbers packets consecutively; the file's index has the true numbers.
        avi_index = [(e.pos, e.timestamp) for e in stream.index_entries] if self._format == "avi" else []
        packet_count, end_offset, end_seconds, has_skipped_bytes = 0, 0.0, 0.0, False
        end_timestamp = float(stream.start_time or 0)
        for packet in self._demux_packets():
            if packet.pos is not None:
                has_skipped_bytes |= 0 < end_offset < packet.pos - max_gap_bytes
                end_offset = max(end_offset, packet.pos + packet.size * PACKET_OVERHEAD_FACTOR)
            else:
                end_offset += packet.size * PACKET_OVERHEAD_FACTOR
            if packet.pts is not None and packet.time_base:
                packet_end = (packet.pts + (packet.duration or 0)) * packet.time_base
                end_seconds = max(end_seconds, float(packet_end))
            if packet.stream_index != stream.index:
                continue
            if self._format == "avi":
                has_skipped_bytes = _restore_avi_timestamp(packet, avi_index)
            timestamp = end_timestamp if packet.pts is None else packet.pts
            if has_skipped_bytes or packet.is_corrupt:
                self._suspect_gaps_near(timestamp)
            self.is_damaged |= packet.is_corrupt
            packet_count, has_skipped_bytes = packet_count + 1, False
            end_timestamp = max(end_timestamp, timestamp + (packet.duration or self._frame_interval))
            if not packet.is_discard:
                heapq.heappush(self._pending_timestamps, timestamp)
            yield packet
        self._record_loss(self._count_truncated_frames(packet_count, end_timestamp, end_seconds))

    def _demux_packets(self) -> Iterator[av.Packet]:
        try:
            yield from (packet for packet in self._container.demux() if packet.size)
        except av.FFmpegError:
            self.is_damaged = True

    def _count_truncated_frames(self, packet_count: int, end_timestamp: float, end_seconds: float) -> int:
        """Return the missing frame count. The video ended at `end_timestamp`, the file at `end_seconds`."""
        stream = self._stream
        if not stream.frames:
            # In other formats the duration is an estimate.
            is_declared = self._format in ("matroska,webm", "flv")
            missing_seconds = self._declared_seconds - end_seconds if is_declared else 0
            missing_count = round(missing_seconds * self.frame_rate)
        else:
            # An edit list or an empty AVI chunk also reduces the packet count, but not the duration.
            duration = stream.frames if self._format == "avi" else stream.duration or 0
            missing_seconds = ((stream.start_time or 0) + duration - end_timestamp) * self._time_base
            missing_count = stream.frames - packet_count
        tolerance_seconds = 0 if self.is_damaged else DURATION_TOLERANCE_SECONDS
        return missing_count if missing_seconds > tolerance_seconds else 0


def _restore_avi_timestamp(packet: av.Packet, index: list[tuple[int, int]]) -> bool:
    """Set `packet.pts` from the (offset, timestamp) `index`. Return whether earlier packets were skipped."""
    packet.pts = packet.dts
    position = bisect.bisect(index, (packet.pos or 0, math.inf)) - 1
    if position < 0 or packet.dts is None or index[position][1] <= packet.dts:
        return False
    packet.pts = index[position][1]
    return True
