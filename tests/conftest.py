"""A rewrite that fails the check against its source fails the test too.

The product leaves such a rewrite out, with a note, and still gives right answers. So a test of those answers alone
would pass however broken the rewrite was. A test that breaks one on purpose is marked `breaks_a_rewrite`.
"""

import pytest

from mixq_onnx.execution.verification.verifier import Verifier


def pytest_configure(config):
    config.addinivalue_line("markers", "breaks_a_rewrite: the test expects the verifier to find a fault")


@pytest.fixture(scope="session")
def faults():
    """The faults that any verifier has found since the last test ended."""
    found, verdict, load_failure = [], Verifier.verdict, Verifier.load_failure

    def watched_verdict(*arguments, **options):
        result = verdict(*arguments, **options)
        if result.fault and not options.get("rounded_tables"):  # Sound rounding too can harm a tiny model.
            found.append(result.fault)
        return result

    def watched_load_failure(*arguments):
        if failure := load_failure(*arguments):
            found.append(failure)
        return failure

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Verifier, "verdict", watched_verdict)
        patch.setattr(Verifier, "load_failure", watched_load_failure)
        yield found


@pytest.fixture(autouse=True)
def _no_rewrite_fails_unnoticed(faults, request):
    yield
    found, faults[:] = faults[:], []
    if found and not request.node.get_closest_marker("breaks_a_rewrite"):
        pytest.fail(f"A rewrite failed the check against its source: {found[0]}")
