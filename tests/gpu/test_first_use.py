"""What earlier tests in the same process would hide."""

import pytest

from tests.gpu.first_uses import USES
from tests.gpu.processes import PATIENCE, run_python, run_script

pytestmark = pytest.mark.timeout(PATIENCE + 10)


@pytest.mark.parametrize("name", USES)
def test_any_work_may_be_a_processs_first(name):
    run_python("-m", "tests.gpu.first_uses", "cuda:0", name)


@pytest.mark.parametrize("attempt", range(5))
def test_workers_that_start_together_do_not_deadlock_with_the_loading_of_libraries(attempt):
    run_python("-m", "tests.gpu.first_uses", "cuda:0", "tasks", "products")


ONLY_THE_SECOND = """
import cuda_standin, cupy, anabranch as ab
from tests.gpu.first_uses import USES, run
{choice}
for name in USES:
    run("cuda:1", name)
    assert not cuda_standin.context_made_by(0), (name, cuda_standin.context_made_by(0))
print(ab.current_device(), (cupy.ones(2) + 1).device.id)
"""


@pytest.mark.parametrize(
    ("choice", "current"), [("", ["cpu", "0"]), ("cupy.cuda.Device(1).use()", ["cuda:1", "1"])]
)
def test_work_for_one_gpu_makes_no_context_on_another_and_keeps_the_users_choice(choice, current):
    pytest.importorskip("cuda_standin")
    assert run_script(ONLY_THE_SECOND.format(choice=choice)) == current
