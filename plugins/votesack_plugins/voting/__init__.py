"""What members' answers say about the truth, for any subset. Votes and cascades both learn from it.

    P(truth = k | answers) = softmax over k of ( w₀ · bias[k] + Σ_m w_m · evidence_m[k] )

A member's evidence is the log likelihood of its answer, learned from that member alone. With all weights at 1
this is naive Bayes. The weights are then fitted for the subset, which undoes the double counting of members
whose errors are correlated.

The values of k are called slots. With closed labels they are the labels. With open labels they are the
answers that were given on the example, and "none of these".

    _model          chooses between the next two
    _closed         evidence on closed labels: from `_confusions`, and from `_soft_outputs` if there are any
    _open           evidence on open labels: from who agrees with whom
    _confidence     calibrates a member's confidence, for both
    _records        each member's accuracy, and samples of the examples
    _softmax        fits the weights
    _rules          the final fit, as a rule that can be saved and served
    _subset_votes   the same for a cascade's many subsets, which `_corrections` refines
"""
