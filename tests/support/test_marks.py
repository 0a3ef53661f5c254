import pytest

from tests.support.broker import Broker
from tests.support.marks import find_marks
from tests.support.pipeline import make_step
from tests.support.programs import torch_python
from tests.support.site import Site


def find_python():
    return [torch_python() for _ in range(2)]


def import_tensorflow():
    import tensorflow

    return tensorflow


@pytest.mark.parametrize(
    ("roots", "marks"),
    [
        ([make_step, 3, "import os"], set()),
        ([lambda: find_python()], {"outside"}),
        ([import_tensorflow], {"outside"}),
        (["import os\nimport keras"], {"outside"}),
        ([Site], {"processes"}),
        ([Broker], {"outside", "processes"}),
    ],
)
def test_marks_follow_what_code_uses(roots, marks):
    assert find_marks(*roots) >= marks
    assert bool(find_marks(*roots)) == bool(marks)


def test_fixture_marks_its_test(site, request):
    assert request.node.get_closest_marker("processes")
