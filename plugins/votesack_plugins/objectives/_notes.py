"""What objectives say beside their answers."""

import votesack

INDEPENDENCE = (
    "The accuracy is a prediction that assumes independent errors. Real members tend to fail on the same "
    "examples, so expect less."
)


def measured_on(pool: votesack.Pool) -> str:
    return (
        f"A figure on the {pool.examples:,} given examples flatters what was chosen or fitted on them. "
        "Expect less on new ones."
    )
