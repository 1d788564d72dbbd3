"""Agreement between predicted and true numbers, which several tasks report."""

from medloom.io.volume import Array
from medloom.tasks.intervals import Estimates, Patients, ratio

AGREEMENT_Z = 1.96


def limits_of_agreement(differences: Array) -> dict[str, float]:
    """Returns Bland and Altman's bias and, from two cases upwards, their 95% limits."""
    if len(differences) < 2:
        return {"bias": float(differences[0])} if len(differences) else {}
    bias, spread = float(differences.mean()), AGREEMENT_Z * float(differences.std(ddof=1))
    return {"bias": bias, "lower_limit": bias - spread, "upper_limit": bias + spread}


def quadratic_kappa(true: Array, predicted: Array, patients: Patients) -> Estimates:
    """Returns Cohen's kappa, in which an error weighs the square of the grades' difference."""
    true, predicted = true - true[0], predicted - true[0]  # large grades would lose precision

    def kappa(observed: Array, mean: Array, other_mean: Array, squares: Array) -> Array:
        return 1 - ratio(observed, squares - 2 * mean * other_mean)

    columns = [(true - predicted) ** 2, true, predicted, true**2 + predicted**2]
    return Estimates.of_function(kappa, columns, patients, (-1, 1))
