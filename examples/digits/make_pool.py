"""Trains and times the demo pool on scikit-learn's digits."""

import csv
import timeit
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import BernoulliNB, GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

models = {
    "lda": LinearDiscriminantAnalysis(),
    "logistic": LogisticRegression(max_iter=2000),
    "gaussian-nb": GaussianNB(),
    "bernoulli-nb": BernoulliNB(),
    "knn-1": KNeighborsClassifier(1),
    "svm": SVC(),
    "tree": DecisionTreeClassifier(random_state=0),
}
X, X_new, y, y_new = train_test_split(*load_digits(return_X_y=True), train_size=300, random_state=0)
here = Path(__file__).parent
with (
    (here / "members.csv").open("w", newline="") as members,
    (here / "votes.csv").open("w", newline="") as votes,
):
    answers = [model.fit(X, y).predict(X_new) for model in models.values()]
    csv.writer(votes).writerows([["truth", *models], *zip(y_new, *answers, strict=True)])
    costs = [
        min(timeit.repeat(lambda it=it: it.predict(X_new[:500]), number=1)) * 1e3 for it in models.values()
    ]
    csv.writer(members).writerows(
        [["name", "cost"], *zip(models, (f"{it:.3f}" for it in costs), strict=True)]
    )
