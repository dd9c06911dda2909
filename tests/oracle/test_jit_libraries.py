"""SciPy, scikit-image and scikit-learn under `ab.jit` give the plain call's results.

Their functions are called between deferred operations, and some are themselves given to `ab.jit`,
which rewrites their code. The usual form takes a seeded sample, and ANABRANCH_STRESS=long all.
"""

import importlib
import random

import numpy as np
import pytest
import scipy
import skimage
import sklearn

from tests.engine.jit.sweep_calls import Call, Layout, Target, find_call, parameters, parameters_of
from tests.engine.jit.sweeping import (
    Sweep,
    between_deferred_work,
    build_no_kernels,
    changing_layouts,
    define,
    is_repeatable,
    sample,
)
from tests.jit_checks import CALLS, always_defer, default_warnings
from tests.stress.harness import amount

pytestmark = pytest.mark.timeout(amount(120, 1200))

NAMESPACE = {"np": np, "scipy": scipy, "skimage": skimage, "sklearn": sklearn}
DTYPES = ["f8", "f8", "f8", "f4", "i8"]
SHAPES = [(9,), (9,), (8, 8), (8, 8), (9, 6), (8, 7, 3)]
LAYOUTS = [Layout(shape, dtype) for shape in SHAPES for dtype in DTYPES]
MODULES = {
    "scipy": """cluster.vq fft integrate interpolate linalg ndimage signal spatial.distance special
    stats""",
    "skimage": """color exposure feature filters measure metrics morphology segmentation
    transform util""",
    "sklearn": "metrics metrics.pairwise preprocessing utils.extmath covariance feature_selection",
}
LEAST_COVERED = {"scipy": 650, "skimage": 190, "sklearn": 100}
# They touch the terminal or global settings, or take seconds or gigabytes even for small arrays.
LEFT_OUT = """bootstrap cubature errstate fast_mcd goodness_of_fit lookfor monte_carlo_test
permutation_test power register_backend set_backend set_global_backend set_workers seterr
skip_backend test threshold_minimum try_all_threshold""".split()  # noqa: SIM905

# Those with much array work in their own Python, in many styles.
REWRITTEN = """scipy.stats.zscore(x); scipy.stats.skew(x); scipy.stats.kurtosis(x, axis=-1)
scipy.stats.gmean(x); scipy.stats.sem(x); scipy.stats.entropy(x, y); scipy.stats.rankdata(x)
scipy.stats.trim_mean(x, 0.2); scipy.stats.circmean(x); scipy.stats.pearsonr(x, y)
scipy.stats.moment(x, 3); scipy.stats.linregress(x[0], v); scipy.stats.norm.pdf(x, c)
scipy.special.softmax(x, axis=1); scipy.special.log_softmax(x); scipy.special.logsumexp(x, 0)
scipy.integrate.simpson(x, x=y.cumsum(-1)); scipy.integrate.cumulative_trapezoid(x, initial=0)
scipy.integrate.trapezoid(x, y); scipy.signal.detrend(x); scipy.signal.hilbert(x)
scipy.signal.fftconvolve(x, y); scipy.signal.wiener(x); scipy.signal.savgol_filter(x, 5, 2)
scipy.signal.welch(x, nperseg=4); scipy.signal.sawtooth(x); scipy.ndimage.gaussian_filter(x, 1)
scipy.ndimage.center_of_mass(x); scipy.ndimage.variance(x, j, [0, 1]); scipy.linalg.pinv(x)
scipy.linalg.polar(x); scipy.linalg.khatri_rao(x, y); scipy.spatial.procrustes(x, y)
scipy.spatial.distance.jensenshannon(x, y); scipy.spatial.distance.correlation(v, x[0])
scipy.cluster.vq.whiten(x); scipy.optimize.rosen(v); scipy.optimize.rosen_der(v)
scipy.optimize.rosen_hess(v); scipy.interpolate.pchip_interpolate(np.arange(len(x)), x, v)
skimage.color.rgb2hsv(x[..., :3]); skimage.color.rgb2lab(x[..., :3])
skimage.color.deltaE_ciede2000(x[..., :3], y[..., :3]); skimage.exposure.rescale_intensity(x)
skimage.exposure.adjust_sigmoid(x); skimage.exposure.equalize_hist(x); skimage.filters.sobel(x)
skimage.filters.threshold_otsu(x); skimage.filters.threshold_sauvola(x, 3)
skimage.filters.unsharp_mask(x); skimage.feature.corner_harris(x); skimage.feature.shape_index(x)
skimage.measure.moments_central(x); skimage.transform.integral_image(x)
skimage.metrics.structural_similarity(x, y, win_size=3, data_range=1)
skimage.restoration.denoise_tv_chambolle(x, max_num_iter=5); skimage.util.img_as_ubyte(x)
skimage.restoration.richardson_lucy(x, y[:3, :3], 3)
skimage.segmentation.chan_vese(x, max_num_iter=3)
sklearn.preprocessing.scale(x); sklearn.preprocessing.normalize(x)
sklearn.preprocessing.minmax_scale(x); sklearn.metrics.r2_score(x, y)
sklearn.metrics.mean_squared_error(x, y); sklearn.metrics.roc_auc_score(j[0], v)
sklearn.metrics.pairwise.euclidean_distances(x, y); sklearn.metrics.pairwise.rbf_kernel(x)
sklearn.utils.extmath.softmax(x); sklearn.utils.extmath.svd_flip(x.T, y)
sklearn.covariance.ledoit_wolf(x); sklearn.feature_selection.r_regression(x, y[:, 0])"""


@pytest.fixture
def ran(monkeypatch):
    build_no_kernels(monkeypatch)
    with default_warnings():
        yield always_defer(monkeypatch)


def targets_in(library):
    for path in (f"{library}.{name}" for name in MODULES[library].split()):
        module = importlib.import_module(path)
        for name in sorted(getattr(module, "__all__", dir(module))):
            function = None if name in LEFT_OUT or name[0] == "_" else getattr(module, name)
            if isinstance(function, np.ufunc):
                inputs = " ".join(f"x{place}" for place in range(function.nin))
                yield Target(f"{path}.{name}", parameters(inputs, "out"))
            elif callable(function) and not isinstance(function, type) and is_own(function, path):
                yield Target(f"{path}.{name}", parameters_of(function))


def is_own(function, path):
    """No distribution of `scipy.stats`, nor what a module without `__all__` has imported."""
    if not hasattr(function, "__name__"):
        return False
    return hasattr(importlib.import_module(path), "__all__") or function.__module__ == path


@pytest.mark.parametrize("device", [None, "sim:0"])
@pytest.mark.parametrize("library", MODULES)
def test_calls_between_deferred_operations(ran, library, device):
    sweep, targets = Sweep(ran, device), sample([*targets_in(library)], 0.18)
    targets = targets[:: 5 if device else 1]  # To a device, one foreign call is like another.
    for target in targets:
        chance = random.Random(f"{target.name} {device}")
        call = find_call(target, chance, LAYOUTS, NAMESPACE)
        if call and is_repeatable(call):
            first = call.layout
            # Some of their compiled code does not check for empty arrays, or for NaN.
            layouts = [*[first] * CALLS, Layout(tuple(n + (n > 3) for n in first.shape), "f8", "F")]
            function = between_deferred_work(call, chance)
            sweep.compare(target.name, call, function, sweep.jit(function), layouts)
    sweep.assert_no_differences()
    assert len(sweep.covered) >= LEAST_COVERED[library] * amount(0.15, 1) / (8 if device else 1)


@pytest.mark.parametrize("device", [None, "sim:0"])
def test_their_own_functions_rewritten(ran, device):
    sweep, first = Sweep(ran, device), Layout((9, 7), "f8")
    texts = sample(REWRITTEN.replace("\n", "; ").split("; "), 0.08 if device else 0.25)
    for text in texts:
        name, _, arguments = text.partition("(")
        call = Call(text, text, first, NAMESPACE)
        assert is_repeatable(call), text
        function = eval(name, NAMESPACE)
        plain, jitted = (
            define(call, [f"return function({arguments}  # {name}"], function=callee)
            for callee in (function, sweep.jit(function))
        )
        layouts = changing_layouts(first, random.Random(text), DTYPES)
        sweep.compare(name, call, plain, jitted, layouts)
    sweep.assert_no_differences()
    assert len(sweep.covered) >= 0.8 * len(texts)
