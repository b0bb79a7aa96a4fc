"""The scikit-learn surface: prepare, choose settings, run an algorithm, expose the result."""

#: Each estimator's module. A run folder's kind is looked up here and nowhere else.
ESTIMATORS = {
    "PersonalizedRegressor": "fedspan.estimators.personal",
    "PersonalizedClassifier": "fedspan.estimators.personal",
    "NeuralClassifier": "fedspan.estimators.neural",
    "NeuralRegressor": "fedspan.estimators.neural",
    "FederatedGLM": "fedspan.estimators.glm",
    "FederatedPCA": "fedspan.estimators.pca",
    "MatrixCompletion": "fedspan.estimators.completion",
}
