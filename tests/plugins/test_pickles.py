"""Pickling is how scikit-learn's estimators are saved, so a class that moves stays at its old path too."""

import pickle

from pools import chosen, sure_votes


def test_a_pickle_that_names_the_score_table_by_its_old_path_loads():
    votes = sure_votes(300)
    ensemble = chosen(votes).ensemble
    pickled = pickle.dumps(ensemble, protocol=2)
    old = pickled.replace(b"rules._score_table\nScoreTable", b"rules._say\nSay")
    assert old != pickled
    assert pickle.loads(old).predict(votes) == ensemble.predict(votes)
