"""Reads sound without torchaudio, whose wheels fit only one build of torch."""

from __future__ import annotations

import io
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from dlpatch.engines.sglang.pack import pack

_SPEECH_RATE = 16_000


@pack.wrap(
    "sglang.srt.multimodal.media_io:load_audio",
    versions=">=1",
    reason="It imports torchaudio for every file, and needs it only to change the sampling rate.",
    remove_when="SGLang reads sound without torchaudio.",
)
def sound_without_torchaudio(
    original: Callable[..., Any], audio_file: Any, sr: int | None = None, mono: bool = True
) -> Any:
    from sglang.srt.multimodal.audio_from_video import is_audio_container
    from sglang.srt.multimodal.media_io import get_video_bytes

    if find_spec("torchaudio") or not isinstance(audio_file, str | bytes):
        return original(audio_file, sr, mono)
    # It reads any kind of file, within the server's limits on hosts, paths and sizes.
    data = get_video_bytes(audio_file)
    if is_audio_container(data[:16]):
        return original(data, sr, mono)
    return _decode_sound(data, sr or _SPEECH_RATE, mono)


def _decode_sound(data: bytes, rate: int, mono: bool) -> Any:
    import numpy
    import soundfile
    from sglang.srt.multimodal.media_budget import check_decoded_bytes

    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            length = -(-file.frames * rate // file.samplerate)
            check_decoded_bytes(max(length, file.frames) * file.channels * numpy.dtype(float).itemsize)
            samples = file.read()
    except soundfile.LibsndfileError as error:
        raise ValueError(f"The sound cannot be decoded: {error.error_string}") from error
    if not len(samples):
        raise ValueError("The sound has no samples.")
    if mono and samples.ndim > 1:
        samples = samples.mean(1)
    if length == len(samples):
        return samples
    # The inverse transform drops the frequencies that the new rate cannot hold.
    spectrum = numpy.fft.rfft(samples, axis=0, norm="forward")
    return numpy.fft.irfft(spectrum, length, axis=0, norm="forward")
