import pytest

from tests.futures.test_event_loops import RUNNERS


@pytest.fixture(params=RUNNERS)
def run(request):
    return RUNNERS[request.param]


@pytest.fixture(params=["for", *RUNNERS])
def drain(request):
    """Appends all results to a list, by each kind of loop."""

    def drain(results, into=None):
        into = [] if into is None else into

        async def main():
            async for result in results:
                into.append(result)

        if request.param == "for":
            into.extend(results)
        else:
            RUNNERS[request.param](main)
        return into

    return drain
