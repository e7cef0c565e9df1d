"""What objectives say beside their answers."""

import votesack

INDEPENDENCE = (
    "The accuracy is a prediction that assumes independent errors. Real members tend to fail on the same "
    "examples, so expect less."
)


def measured_on(pool: votesack.Pool) -> str:
    return (
        f"The figure here is measured on the {pool.examples:,} given examples. Where these also chose the "
        "ensemble, expect less on new ones."
    )
