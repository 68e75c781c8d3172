"""`KNeighborsTransformer` beside the scikit-learn class that it replaces."""

import inspect

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import neighbors
from sklearn.datasets import load_digits
from sklearn.manifold import TSNE, trustworthiness
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from gsl_kernels.integrations.sklearn import KNeighborsTransformer

RANDOM = np.random.default_rng(0)
X, Y = (RANDOM.normal(size=(n, 9)) * (RANDOM.random((n, 9)) < 0.8) for n in (60, 25))
FORMS = {
    "float64": np.asarray,
    "float32": lambda x: np.asfortranarray(x, np.float32),
    "integers": lambda x: (1e6 * x).astype(int),
    "frame": pd.DataFrame,
    "sparse": sparse.csc_matrix,
}
OPTIONS = [
    {},
    {"mode": "connectivity", "n_neighbors": 1},
    {"p": 1, "n_jobs": 2},
    {"metric": "cosine", "recall": 0.9},
    {"metric": "sqeuclidean"},
    {"metric": "l2", "algorithm": "brute"},
]


@parametrize_with_checks([KNeighborsTransformer(recall=0.99)])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_it_takes_every_argument_of_the_original():
    theirs = inspect.signature(neighbors.KNeighborsTransformer).parameters
    defaults = {name: parameter.default for name, parameter in theirs.items()}
    assert KNeighborsTransformer().get_params() == defaults | {"recall": None}


def assert_alike(options, x, y):
    ours = KNeighborsTransformer(**options)
    theirs = neighbors.KNeighborsTransformer(**{k: v for k, v in options.items() if k != "recall"})
    for call in (
        lambda model: model.fit_transform(x),
        lambda model: model.transform(y),
        lambda model: model.kneighbors_graph(n_neighbors=3, mode="distance"),
    ):
        found, expected = call(ours), call(theirs)
        assert type(found) is type(expected) and found.dtype == expected.dtype
        assert np.array_equal(found.indices, expected.indices)
        np.testing.assert_allclose(found.data, expected.data, rtol=1e-4, atol=1e-5)
    assert ours.get_params()["algorithm"] == theirs.algorithm


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_graphs_match(options, form):
    if form == "sparse" and options.get("metric") == "sqeuclidean":
        with pytest.raises(ValueError, match="sparse"):  # as in the original
            KNeighborsTransformer(**options).fit(FORMS[form](X))
    else:
        assert_alike(options, FORMS[form](X), FORMS[form](Y))


def test_other_metrics_and_mixed_inputs_match():
    assert_alike({"p": 3, "algorithm": "kd_tree", "leaf_size": 5}, X, Y)
    assert_alike({"metric_params": {"w": np.arange(1.0, 10)}}, X, Y)
    assert_alike({"metric": lambda a, b: abs(a - b).max()}, X, Y)
    assert_alike(
        {"metric": "precomputed"}, *(np.linalg.norm(x[:, None] - X, axis=2) for x in (X, Y))
    )
    assert_alike({}, sparse.csr_array(X), Y)


@pytest.mark.parametrize("form", ["float32", "sparse"])
def test_distances_are_true_far_from_the_origin(form):
    x = np.concatenate([X, X[:5]]).astype(np.float32) + 1000
    distances, indices = KNeighborsTransformer().fit(FORMS[form](x)).kneighbors(FORMS[form](x))
    assert np.array_equal(indices[:, 0], np.arange(65)) and not np.signbit(distances).any()
    np.testing.assert_allclose(distances, np.linalg.norm(x[:, None] - x[indices], axis=2), 1e-5)


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="recall"):
        KNeighborsTransformer(recall=2).fit(X)
    with pytest.raises(ValueError, match="n_neighbors"):
        KNeighborsTransformer(n_neighbors=60).fit_transform(X)


def test_it_drives_tsne():
    x = load_digits().data[:150]
    tsne = TSNE(perplexity=10, metric="precomputed", init="random", max_iter=300, random_state=0)
    embedded = make_pipeline(KNeighborsTransformer(n_neighbors=32), tsne).fit_transform(x)
    assert trustworthiness(x, embedded) > 0.9
