# Which p(n,k) predicts the vote best? votesack run examples/providers.yaml --out out/providers
members: digits/members.csv
votes: digits/votes.csv
estimate: false

grid:
  budget: [1, 2]
  objective: [multiclass, correlated]
  provider:
    - majority
    - { kind: closed-form, classes: 10 }
    - empirical
