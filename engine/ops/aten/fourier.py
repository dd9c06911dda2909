"""Fourier transforms, as speech front ends and token mixers use them."""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.engine.ops.aten.convolution import overlap_add
from anabranch.engine.ops.aten.creation import chosen, factory
from anabranch.engine.ops.aten.declaring import aten, schema
from anabranch.engine.ops.aten.padding import with_margins
from anabranch.engine.ops.aten.rules import Tensor, axes, contiguous, floating, promoted
from anabranch.engine.ops.aten.shapes import unfold

_FFT: dict[str, Any] = {"seconds_per_element": 1e-8}
# ATen's codes say how to scale: not at all, by the root of the length, or by the length.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = _FORWARD_NORMS[::-1]


def _transform(xp: Any, name: str, x: Tensor, sizes: Any, dims: Any, norm: str | None) -> Tensor:
    if name in ("hfft", "ihfft"):  # Each is the other direction's real transform, conjugated.
        norm = _INVERSE_NORMS[_FORWARD_NORMS.index(norm or "backward")]
        if name == "hfft":
            return _transform(xp, "irfft", x.conj(), sizes, dims, norm)
        return _transform(xp, "rfft", x, sizes, dims, norm).conj()
    if not x.ndim:
        raise ValueError("a Fourier transform needs a tensor with at least one dimension")
    x = floating(x)
    if dims is None and sizes is not None:
        dims = range(x.ndim - len(sizes), x.ndim)
    over = axes(dims, x.ndim)
    if sizes is not None:
        sizes = [x.shape[dim] if n == -1 else n for dim, n in zip(over, sizes, strict=True)]
    result = getattr(xp.fft, f"{name}n")(x, sizes, over, norm)
    dtype = x.real.dtype if name == "irfft" else np.result_type(x.dtype, np.complex64)
    return contiguous(result.astype(dtype, copy=False))


def _declare_transform(name: str) -> None:
    aten(f"fft_{name}", **_FFT)(
        lambda xp, self, n=None, dim=-1, norm=None: _transform(
            xp, name, self, None if n is None else [n], [dim], norm
        )
    )
    for suffix, dims in (("2", [-2, -1]), ("n", None)):
        aten(f"fft_{name}{suffix}", schema("self", s=None, dim=dims, norm=None), **_FFT)(
            lambda xp, *args: _transform(xp, name, *args)
        )


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _declare_transform(_name)
aten("fft_fftshift")(lambda xp, self, dim=None: xp.fft.fftshift(self, axes(dim, self.ndim)))
aten("fft_ifftshift")(lambda xp, self, dim=None: xp.fft.ifftshift(self, axes(dim, self.ndim)))
factory("fft_fftfreq")(
    lambda xp, n, d=1.0, dtype=None: _frequencies(
        (xp.arange(n) + n // 2) % n - n // 2, n * d, dtype
    )
)
factory("fft_rfftfreq")(
    lambda xp, n, d=1.0, dtype=None: _frequencies(xp.arange(n // 2 + 1), n * d, dtype)
)


def _frequencies(cycles: Tensor, duration: float, dtype: Any) -> Tensor:
    return (cycles / duration).astype(chosen(dtype))


@aten("_fft_r2c", **_FFT)
def _real_to_complex(xp: Any, self: Tensor, dim: Any, normalization: int, onesided: bool) -> Tensor:
    name = "rfft" if onesided else "fft"
    return _transform(xp, name, self, None, dim, _FORWARD_NORMS[normalization])


@aten("_fft_c2c", **_FFT)
def _complex_to_complex(xp: Any, self: Tensor, dim: Any, normalization: int, forward: bool) -> Any:
    name, norms = ("fft", _FORWARD_NORMS) if forward else ("ifft", _INVERSE_NORMS)
    return _transform(xp, name, self, None, dim, norms[normalization])


@aten("_fft_c2r", **_FFT)
def _complex_to_real(
    xp: Any, self: Tensor, dim: Any, normalization: int, last_dim_size: int
) -> Any:
    sizes = [-1] * (len(dim) - 1) + [last_dim_size]
    return _transform(xp, "irfft", self, sizes, dim, _INVERSE_NORMS[normalization])


@aten("stft", **_FFT)
def _short_time(
    xp: Any,
    self: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    window = _centred(xp, window, win_length, n_fft, self.dtype)
    if align_to_window:
        margin = (n_fft - (win_length or n_fft)) // 2
        self = with_margins(xp, self, [(margin, margin)])
    self, window = promoted(self, window)
    frames = unfold(xp, self, -1, n_fft, hop_length or n_fft // 4) * window
    is_real = frames.dtype.kind != "c"
    name = "rfft" if (is_real if onesided is None else onesided) else "fft"
    spectra = _transform(xp, name, frames, None, [-1], "ortho" if normalized else None)
    spectra = spectra.swapaxes(-1, -2)
    if not is_real if return_complex is None else return_complex:
        return spectra
    return xp.stack([spectra.real, spectra.imag], -1)


@aten("istft", **_FFT)
def _inverse_short_time(
    xp: Any,
    self: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    window = _centred(xp, window, win_length, n_fft, self.real.dtype)[:, None]
    spectra, norm = self.reshape(-1, 1, *self.shape[-2:]), "ortho" if normalized else None
    frames = _transform(xp, "ifft" if return_complex else "irfft", spectra, [n_fft], [2], norm)
    hop = hop_length or n_fft // 4
    total = n_fft + hop * (self.shape[-1] - 1)
    # The envelope is summed in the window's own dtype, but for bools, which PyTorch counts.
    squares = (window * window).astype(np.int64) if window.dtype.kind == "b" else window * window
    signal, envelope = (
        overlap_add(xp, parts, [total], [hop], [1])
        for parts in (
            xp.multiply(*promoted(frames, window)),
            xp.broadcast_to(squares, (1, *frames.shape[1:])),
        )
    )
    signal, envelope = promoted(signal, envelope)
    start = n_fft // 2 if center else 0
    length = total - 2 * start if length is None else length
    result = with_margins(xp, signal / envelope, [(-start, start + length - total)])
    return result.reshape((*self.shape[:-2], length))


def _centred(xp: Any, window: Tensor, length: int | None, n_fft: int, dtype: Any) -> Tensor:
    window = xp.ones(length or n_fft, dtype) if window is None else window
    spare = n_fft - len(window)
    return with_margins(xp, window, [(spare // 2, spare - spare // 2)])
