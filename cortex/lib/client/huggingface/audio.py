"""Decodes a sound file to the samples that a speech model takes."""

import io

import av
import numpy as np

from cortex.lib.errors import InputError, TooLarge
from cortex.lib.tensor.signature import Array

MAX_SECONDS = 1800
# Not all that FFmpeg reads: a playlist would have it open files and URLs.
_OPTIONS = {"format_whitelist": "wav,flac,mp3,ogg,mov,matroska,aac", "protocol_whitelist": "none"}


def decode_audio(data: bytes, rate: int) -> Array:
    """Return a file's sound as one channel of floats, at that sampling rate. Raises HTTPError."""
    resampler, pieces, count = av.AudioResampler("flt", "mono", rate), [], 0
    try:
        with av.open(io.BytesIO(data), "r", options=_OPTIONS) as file:
            for frame in file.decode(audio=0):
                pieces += (new := resampler.resample(frame))
                if (count := count + sum(each.samples for each in new)) > MAX_SECONDS * rate:
                    raise TooLarge(f"the audio is over {MAX_SECONDS // 60} minutes long; split it")
            pieces += resampler.resample(None)
    except (av.FFmpegError, IndexError, ValueError):
        pieces = []
    if not pieces:
        raise InputError(
            "the audio is empty or damaged, or is not WAV, FLAC, MP3, Ogg, M4A or WebM"
        )
    return np.concatenate([each.to_ndarray().ravel() for each in pieces])
