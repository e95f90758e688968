"""Implement scikit-learn's estimator conventions for all engines, without importing scikit-learn."""

import inspect
import warnings
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from brainlvq.algorithms.checks import MAX_CLUSTERS, check_count, check_feature_names, check_matrix, get_feature_names
from brainlvq.algorithms.competition import compute_fuzzy_partition
from brainlvq.algorithms.distances import map_distances, nearest_prototype
from brainlvq.algorithms.samples import Samples
from brainlvq.errors import FitError, InputError


class NotFittedError(FitError, ValueError, AttributeError):
    """An estimator was used before `fit`. It has the bases of scikit-learn's error of this name."""


class Estimator(ABC):
    """Base class of the engines. Parameters are stored as given, and validated by `fit`.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        The centres, in the units of X.
    labels_ : ndarray of shape (n_samples,)
        The cluster of each training sample.
    m_ : float
        The final fuzzifier, which `predict_proba` uses.
    n_iter_ : int
        The number of iterations.
    objective_history_ : ndarray of shape (n_iter_,)
        The objective before each iteration, in squared units of X.
    converged_ : bool
        False if the fit reached `max_iter` or collapsed.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Defined only if X had string column names. A data frame with other names or another order is then an error.
    """

    n_clusters: int
    random_state: Any

    cluster_centers_: np.ndarray
    labels_: np.ndarray
    m_: float
    n_iter_: int
    objective_history_: np.ndarray
    converged_: bool
    n_features_in_: int
    feature_names_in_: np.ndarray

    @abstractmethod
    def _fit(self, samples: Samples) -> str | None:
        """Set the engine's fitted attributes. Return an error message if the fit collapsed."""

    def _label_training_samples(self, X: np.ndarray) -> np.ndarray:
        return self.predict(X)

    def fit(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the engine to X.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples. A data frame's column names are stored in `feature_names_in_`.
        y : ignored
            Present for scikit-learn's pipelines.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights, which multiply each sample's term in the prototypes' update.

        Returns
        -------
        self

        Warns
        -----
        RuntimeWarning
            If prototypes coincide. `converged_` is then False.
        """
        if collapse_message := self._fit_and_label(X, sample_weight):
            warnings.warn(collapse_message, RuntimeWarning, stacklevel=2)
        return self

    def fit_or_fail(self, X: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit as `fit` does, but treat coincident prototypes as an error.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights.

        Returns
        -------
        self

        Raises
        ------
        FitError
            If the fit collapsed.
        """
        if collapse_message := self._fit_and_label(X, sample_weight):
            raise FitError(collapse_message)
        return self

    def _fit_and_label(self, X: ArrayLike, sample_weight: ArrayLike | None) -> str | None:
        check_count(self.n_clusters, "n_clusters", maximum=MAX_CLUSTERS)
        self._set_feature_names(get_feature_names(X))
        X = check_matrix(X)
        self.n_features_in_ = X.shape[1]
        collapse_message = self._fit(Samples.from_array(X, sample_weight))
        self.labels_ = self._label_training_samples(X)
        return collapse_message

    def _set_feature_names(self, names: np.ndarray | None) -> None:
        vars(self).pop("feature_names_in_", None)
        if names is not None:
            self.feature_names_in_ = names

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Assign each sample to the cluster of its nearest centre or, for a map, of its nearest node.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,)
            Cluster indices, from 0.
        """
        return nearest_prototype(self._check_samples(X), self.cluster_centers_)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Compute fuzzy memberships at `m_`. For a map they are those of each sample's nearest node.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples, n_clusters)
            Rows sum to 1.
        """
        X = self._check_samples(X)
        return map_distances(lambda squared, _: compute_fuzzy_partition(squared, self.m_).T, X, self.cluster_centers_)

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Compute the distances to the cluster centres.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples, n_clusters)
            Euclidean distances, in the units of X.
        """
        X = self._check_samples(X)
        return map_distances(
            lambda squared, normalization: np.sqrt(squared).T * normalization.scale, X, self.cluster_centers_
        )

    def score(self, X: ArrayLike, y: object = None) -> float:
        """Score the centres on X.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.
        y : ignored
            Present for scikit-learn's pipelines.

        Returns
        -------
        float
            Minus the mean squared distance to the nearest centre, so that higher is better.
        """
        return -float(np.square(self.transform(X).min(axis=1)).mean())

    def fit_predict(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> np.ndarray:
        """Call `fit` and return `labels_`."""
        return self.fit(X, y, sample_weight).labels_

    def fit_transform(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> np.ndarray:
        """Call `fit` and return `transform(X)`."""
        return self.fit(X, y, sample_weight).transform(X)

    def check_fitted(self) -> None:
        """Raise NotFittedError unless `fit` has been called."""
        if not hasattr(self, "cluster_centers_"):
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet: call fit first")

    def _check_samples(self, X: ArrayLike) -> np.ndarray:
        """Validate new samples against those that `fit` was given."""
        self.check_fitted()
        check_feature_names(get_feature_names(X), getattr(self, "feature_names_in_", None))
        return check_matrix(X, n_features=self.n_features_in_, estimator_name=type(self).__name__)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's parameters by name. `deep` is ignored."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        """Set constructor parameters by name, and return the estimator."""
        if unknown := params.keys() - self.get_params().keys():
            raise InputError(f"{type(self).__name__} has no parameter {', '.join(sorted(unknown))}")
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        representations = {name: repr(value) for name, value in self.get_params().items()}
        changed = [f"{name}={text}" for name, text in representations.items() if text != repr(defaults[name].default)]
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags, TransformerTags  # only scikit-learn calls this method

        return Tags("clusterer", TargetTags(required=False), transformer_tags=TransformerTags())
