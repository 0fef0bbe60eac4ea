from tests.fuzz.caps import outcomes_of


def test_any_filter_is_evaluated_or_refused():
    assert outcomes_of("filters", 400) == {"taken", "refused"}


def test_a_damaged_model_or_index_is_refused_or_keeps_every_kernel_within_bounds(cache):
    kept = cache.mkdir("bounds-checked-kernels")  # As the others are, until a kernel's source changes.
    outcomes = outcomes_of("stored_files", 300, NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(kept))
    assert outcomes == {"taken", "refused"}


def test_any_raw_entry_is_followed_and_a_damaged_manifest_costs_no_change():
    assert outcomes_of("feed_and_manifests", 24) == {"taken", "refused"}
