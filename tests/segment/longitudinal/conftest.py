import pytest

from brainlvq.workflows import pair_analysis


@pytest.fixture(scope="module", autouse=True)
def visit_cache():
    """Segment each visit's files once for a module, with the settings of the first test that uses them."""
    load_visit, visits = pair_analysis._load_visit, {}

    def load_cached_visit(inputs, study, settings):
        key = (inputs.name, *study.inputs)
        if key not in visits:
            visits[key] = load_visit(inputs, study, settings)
        return visits[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pair_analysis, "_load_visit", load_cached_visit)
        yield
