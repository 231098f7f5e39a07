"""What differs between two ears, and so tells where a sound comes from."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_WINDOW, _BANDS = 400, 40
WIDTH = 3 * _BANDS
_GAIN = 4
"""Beside thousands of the encoder's values, these few would otherwise be learnt last."""


def differences(wave: Tensor, hop: int, frames_per_token: int, tokens: int) -> Tensor:
    """For each token and band: the difference in level, and the sine and the cosine less 1 of that in phase.

    All are shares of the band's power, so loudness does not matter, and one channel or two equal ones give zeros.
    """
    frames = tokens * frames_per_token
    wave = pad(wave.expand(2, -1), (0, frames * hop - wave.shape[1]))
    spectra = torch.stft(wave, _WINDOW, hop, window=torch.hann_window(_WINDOW), return_complex=True)
    left, right = spectra[:, 1:, :frames]

    def pooled(values: Tensor) -> Tensor:
        return values.reshape(_BANDS, -1, tokens, frames_per_token).sum((1, 3)).T

    lefts, rights, cross = pooled(left.abs() ** 2), pooled(right.abs() ** 2), pooled(left * right.conj())
    power = (lefts + rights) / 2
    floor = 1e-6 * power.max() + 1e-20  # Silence has no direction.
    return _GAIN * torch.cat(
        [each / (power + floor) for each in ((lefts - rights) / 2, cross.imag, cross.real - power)], 1
    )
