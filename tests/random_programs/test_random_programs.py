"""Random Programs: compiled results against the reference, and transforms against what they mean."""

import numpy as np
import pytest

from accy.backends.cuda.architecture import A100, H100
from accy.backends.plan import Launch, walk
from accy.base import dtypes
from accy.compiler.pipeline import plan_program
from accy.tensor.reference import Reference
from accy.transforms import reverse
from accy.transforms.batching import batch
from accy.transforms.flags import floats, pick, spread
from accy.transforms.jvp import jvp
from accy.transforms.rewrite import Unroller, prune

from .comparison import disagreement, failure, report
from .generator import Case, random_array, random_case
from .processors import LEVELS, guarded_device


@pytest.fixture
def seeds(thorough):
    return lambda quick: range(quick * (50 if thorough else 1))


def run(case, program, arguments):
    return Reference(case.symbols).run(program, arguments)


def require_agreement(device, seeds, **options):
    for seed in seeds:
        if failure(case := random_case(seed, **options), device):
            pytest.fail(f"seed {seed}:\n{report(case, device)}")


def test_devices_agree_with_the_reference(device, seeds):
    require_agreement(device, seeds(60))


@pytest.mark.parametrize("level", [*LEVELS, "wide"])
def test_each_kind_of_x86_stays_inside_its_buffers(level, seeds):
    if not guarded_device(level):
        pytest.skip(f"needs {level}")
    require_agreement(f"guarded-{level}", seeds(25))


def test_gpu_schedules_agree_with_the_reference(seeds):
    require_agreement("simulator", seeds(30), largest=5000)


def test_gpu_kernels_assemble(assemble, seeds):
    for seed in seeds(12):
        architecture = (A100, H100)[seed % 2]
        steps = walk(plan_program(random_case(seed).program, architecture.target).steps)
        for kernel in {step.kernel for step in steps if isinstance(step, Launch)}:
            assert ".entry" in assemble(kernel, architecture), seed


def test_a_wrong_element_is_noticed():
    case = next(c for c in map(random_case, range(99)) if c.program.results[0].dtype == dtypes.float32)
    results = [np.array(y) for y in run(case, case.program, case.arguments)]
    assert disagreement(case, results) is None
    results[0].flat[-1] += 0.01
    assert "result 0 differs in 1 of" in disagreement(case, results)


def test_batching_is_a_loop(seeds):
    for seed in seeds(150):
        case, rng = random_case(seed, largest=500), np.random.default_rng(seed)
        flags = [rng.random() < 0.6 for _ in case.arguments]
        stacked = [
            random_array(rng, x.dtype, (3, *x.shape)) if flag else x
            for x, flag in zip(case.arguments, flags, strict=True)
        ]
        results = run(case, batch(case.program, 3, flags), stacked)
        for lane in range(3):
            arguments = [x[lane, ...] if flag else x for x, flag in zip(stacked, flags, strict=True)]
            one = Case(case.program, arguments, case.symbols)
            assert not disagreement(one, [y[lane, ...] for y in results]), seed


def test_pruning_and_unrolling_change_nothing(seeds):
    for seed in seeds(100):
        case = random_case(seed, largest=500)
        for rewrite in (prune, Unroller(2).rewrite, Unroller(None).rewrite):
            assert not disagreement(case, run(case, rewrite(case.program), case.arguments)), seed


def dot(xs, ys):
    return sum(np.sum(x * y) for x, y in zip(xs, ys, strict=True))


def test_derivatives_match_differences_and_each_other(seeds):
    compared = 0
    for seed in seeds(200):
        case, rng = random_case(seed, smooth=True, largest=200), np.random.default_rng(seed + 1)
        program, arguments = case.program, case.arguments
        moving = [flag and rng.random() < 0.8 for flag in floats(program.parameters)]
        wanted, count = floats(program.results), len(program.results)
        tangents = [rng.normal(size=x.shape) for x in pick(arguments, moving)]
        pushed = run(case, jvp(program, moving, wanted), arguments + tangents)[count:]

        linear_first, linear = reverse.linearize(program, moving, wanted)
        for a, b in zip(
            run(case, linear, run(case, linear_first, arguments)[count:] + tangents), pushed, strict=True
        ):
            np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9, err_msg=str(seed))

        first, second = reverse.vjp(program, moving, wanted)
        cotangents = [rng.normal(size=y.shape) for y in pushed]
        pulled = run(case, second, run(case, first, arguments)[count:] + cotangents)
        slope = dot(pushed, cotangents)
        assert dot(pulled, tangents) == pytest.approx(slope, rel=1e-8, abs=1e-8), seed

        def moved(step, case=case, moving=moving, wanted=wanted, tangents=tangents, cotangents=cotangents):
            pairs = zip(case.arguments, spread(moving, tangents), strict=True)
            results = run(
                case, case.program, [x if t is None else np.asarray(x + step * t) for x, t in pairs]
            )
            return dot(pick(results, wanted), cotangents)

        coarse, fine = ((moved(step) - moved(-step)) / (2 * step) for step in (1e-5, 1e-6))
        # A difference means nothing if a corner lies within the step, or if rounding swamps the step.
        if coarse == pytest.approx(fine, rel=1e-6, abs=1e-6) and abs(moved(0)) < 1e5:
            compared += slope != 0
            assert slope == pytest.approx(fine, rel=1e-4, abs=1e-4), seed
    assert compared > len(seeds(200)) / 2
